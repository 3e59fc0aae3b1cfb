# From the repository's root:
#   docker build -f ops/deploy/Dockerfile -t baton .
#   docker build -f ops/deploy/Dockerfile -t baton:cuda --build-arg BASE=nvidia/cuda:12.9.1-runtime-ubuntu24.04 .
ARG BASE=debian:bookworm-slim

FROM rust:1.95-bookworm AS build
# libprotobuf-dev has the google/protobuf/*.proto files that etcd's import.
# Debian keeps only a package's newest version, so a pinned one would soon stop the build.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends protobuf-compiler libprotobuf-dev \
 && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --features etcd && cp target/release/baton /baton

# hadolint ignore=DL3006
FROM ${BASE}
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates curl tini \
 && rm -rf /var/lib/apt/lists/* \
 && install -d -o 10001 -g 10001 /cache
COPY --from=build /baton /usr/local/bin/baton
USER 10001:10001
ENV HOME=/cache BATON_CACHE=/cache/baton HF_HOME=/cache/huggingface
ENV BATON_HOST=0.0.0.0 BATON_LISTEN=0.0.0.0:7000 BATON_METRICS=0.0.0.0:7001
EXPOSE 8000/tcp 7000/udp 7001/tcp
# Process 1 ignores signals that it has no handler for, and Baton has none while it downloads or compiles kernels.
ENTRYPOINT ["tini", "--", "baton"]
CMD ["--help"]
