name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95.0 --profile minimal && rustup default 1.95.0
      - run: cargo xtask dist && cargo xtask image
      - run: cargo xtask image --all-architectures
        if: matrix.arch == 'amd64'
      - name: Write the SBOM
        run: |
          cargo install --locked cargo-cyclonedx
          cargo cyclonedx --format json --manifest-path interceptor/Cargo.toml
          mv interceptor/interceptor.cdx.json "target/dist/interceptor-${GITHUB_REF_NAME#v}-${{ matrix.arch }}.cdx.json"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: target/dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: helm package deploy/chart --destination dist
      - name: Check and join the checksums
        working-directory: dist
        run: |
          sha256sum --check ./*.sha256 && rm ./*.sha256
          sha256sum -- * > "$RUNNER_TEMP/SHA256SUMS" && mv "$RUNNER_TEMP/SHA256SUMS" .
      - run: gh release create "$GITHUB_REF_NAME" --draft --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}
