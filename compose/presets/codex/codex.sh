#!/bin/sh
# Starts Codex. On a terminal it fetches announcements from GitHub, and no setting stops that. Kept
# from the proxy, the fetch fails in the sandbox and leaves no change to decide.
set -eu

NO_PROXY=$NO_PROXY,raw.githubusercontent.com exec /opt/codex/codex_cli_bin/bin/codex "$@"
