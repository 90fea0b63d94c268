# Static binaries and nothing else. The context is the `bin` folder that `make build` fills.
FROM scratch
COPY bulkhead-* /bin/
# Names the group that owns this host's Docker socket, for the isolator's `group_add`.
COPY group /etc/group
