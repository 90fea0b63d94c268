# The same image as Dockerfile's, for a clone with no Rust. The context is the repository.
ARG BUILDER=rust:1.95-bookworm

FROM ${BUILDER} AS builder
# So that `bulkhead down --purge` can find this stage.
LABEL dev.bulkhead.builder=true
ARG PROFILE=release
WORKDIR /src
COPY . .
RUN make build PROFILE=${PROFILE} TARGETS=--bins BIN=/out

FROM scratch
COPY --from=builder /out/bulkhead* /bin/
# Only so that the isolator's `group_add` resolves; see compose.override.yaml.
COPY --from=builder /out/group /etc/group
