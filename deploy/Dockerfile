# The same contents as `cargo xtask image`, for builders that need a Dockerfile.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN host="$(rustc --print host-tuple)" \
    && RUSTFLAGS=-Ctarget-feature=+crt-static cargo build --locked --release --package interceptor --target "$host" \
    && cp "target/$host/release/interceptor" /interceptor

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /interceptor /bin/interceptor
ENV PATH=/bin
ENTRYPOINT ["/bin/interceptor"]
# For Bottlerocket, whose bootstrap containers take no arguments.
CMD ["guard"]
