name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Rust
        run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - name: Lint, test and red-team under runc and gVisor
        run: .ci/run
      - name: Check the dependencies for advisories
        if: ${{ !cancelled() }}
        run: make advisories
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: redteam
          path: target/redteam-*
