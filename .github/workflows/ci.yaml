name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: rustup toolchain install 1.95.0 --profile default && rustup default 1.95.0
      - run: cargo xtask test
  # The other half of .ci/run. It needs Debian's kernel packages.
  verifier:
    runs-on: ubuntu-24.04
    container: rust:1.95-bookworm
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: cargo xtask verifier
