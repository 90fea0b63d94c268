#!/bin/sh
# Starts Claude Code. In a new HOME, it first answers the questions that the sandbox makes moot.
set -eu

# No telemetry or update checks, and no JIT, which has crashed under gVisor.
export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
export CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL=1
export DISABLE_INSTALLATION_CHECKS=1
export BUN_JSC_useJIT="${BUN_JSC_useJIT:-0}"

if [ ! -e "$HOME/.claude.json" ]; then
    mkdir -p "$HOME/.claude"
    cat >"$HOME/.claude/settings.json" <<JSON
{
  "permissions": { "defaultMode": "bypassPermissions", "deny": ["WebSearch"] },
  "skipDangerousModePermissionPrompt": true,
  "skipWebFetchPreflight": true
}
JSON
    cat >"$HOME/.claude.json" <<JSON
{
  "hasCompletedOnboarding": true,
  "customApiKeyResponses": { "approved": ["bulkhead-dummy-key"], "rejected": [] },
  "projects": { "/sandbox/workspace": { "hasTrustDialogAccepted": true } }
}
JSON
fi

exec /opt/claude/claude_agent_sdk/_bundled/claude "$@"
