# From the repository root: docker build -f scripts/docker/Dockerfile -t larder .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin larder

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/larder /usr/local/bin/
USER 65532:65532
# Mount or copy your route files to /routes. Keep port 8081 off the public network.
ENV LARDER_ROUTES=/routes LARDER_LISTEN=0.0.0.0:8080 LARDER_ADMIN_LISTEN=0.0.0.0:8081
EXPOSE 8080 8081
ENTRYPOINT ["larder"]
CMD ["serve"]
