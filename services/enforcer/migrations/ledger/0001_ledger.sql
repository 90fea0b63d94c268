-- Changes that verified when they arrived. Rows are never deleted.
CREATE TABLE ledger_changes (
    id         TEXT PRIMARY KEY,
    document   BLOB NOT NULL,
    signatures TEXT NOT NULL -- a JSON array of armored SSHSIGs
) STRICT;

-- Grants and whole changes that must never count, even if they have yet to arrive.
CREATE TABLE ledger_revocations (
    id TEXT PRIMARY KEY
) STRICT;

CREATE TABLE ledger_uses (
    grant_id TEXT PRIMARY KEY,
    uses     INTEGER NOT NULL
) STRICT;
