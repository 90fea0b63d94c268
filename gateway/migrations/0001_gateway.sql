-- Times are microseconds since 1970. States are the numbers of their enums in the public protos.

-- `record` is what is hashed. The other columns repeat parts of it, for filtering.
CREATE TABLE audit_records (
    sequence   INTEGER PRIMARY KEY,
    record     TEXT NOT NULL,
    hash       BLOB NOT NULL,
    time       INTEGER NOT NULL,
    kind       TEXT NOT NULL,
    group_name TEXT NOT NULL,
    session_id TEXT NOT NULL,
    subject    TEXT GENERATED ALWAYS AS (substr(kind, 1, instr(kind, '.') - 1))
) STRICT;
CREATE INDEX audit_by_kind ON audit_records (kind);
CREATE INDEX audit_by_subject ON audit_records (subject);
CREATE INDEX audit_by_group ON audit_records (group_name);
CREATE INDEX audit_by_session ON audit_records (session_id);

-- One row. Kept apart from the records, so that new ones never grow over a cut tail.
CREATE TABLE audit_head (
    sequence INTEGER NOT NULL,
    hash     BLOB NOT NULL,
    synced   INTEGER NOT NULL -- records up to this one survive power loss
) STRICT;
INSERT INTO audit_head VALUES (0, zeroblob(32), 0);

-- The last event stored from each enforcer's outbox.
CREATE TABLE outbox_cursors (
    service  TEXT PRIMARY KEY,
    sequence INTEGER NOT NULL
) STRICT;

CREATE TABLE changes (
    position      INTEGER PRIMARY KEY,
    id            TEXT NOT NULL UNIQUE,
    document      BLOB NOT NULL,
    state         INTEGER NOT NULL,
    group_name    TEXT NOT NULL,
    fingerprint   TEXT NOT NULL,    -- equal for changes that ask for the same thing
    original      TEXT NOT NULL,    -- its own id, unless it is a narrower copy
    raised_by     TEXT,             -- the session whose allowance it counts against
    summary       TEXT NOT NULL,    -- a JSON array: the diff as it was last judged
    request_count INTEGER NOT NULL DEFAULT 1,
    created       INTEGER NOT NULL,
    expires       INTEGER NOT NULL,
    decided_by    TEXT NOT NULL DEFAULT '',
    decided       INTEGER,
    revision      INTEGER NOT NULL UNIQUE -- rises across the table, for watchers
) STRICT;
CREATE INDEX changes_by_state ON changes (state);
CREATE INDEX changes_by_group ON changes (group_name, state);
CREATE INDEX changes_by_fingerprint ON changes (fingerprint, state);
CREATE INDEX changes_by_original ON changes (original);

CREATE TABLE change_signatures (
    change_id TEXT NOT NULL REFERENCES changes (id),
    operator  TEXT NOT NULL,
    signature TEXT NOT NULL,
    PRIMARY KEY (change_id, operator)
) STRICT;

-- Every session that has asked for a change.
CREATE TABLE change_askers (
    session_id TEXT NOT NULL,
    change_id  TEXT NOT NULL REFERENCES changes (id),
    PRIMARY KEY (session_id, change_id)
) STRICT;

-- Ids of revoked grants and of rejected changes. Rows are never deleted.
CREATE TABLE revocations (
    id TEXT PRIMARY KEY
) STRICT;

-- The digests of the seed secrets that the keyvault has taken.
CREATE TABLE seeded_secrets (
    digest TEXT PRIMARY KEY
) STRICT;

CREATE TABLE sessions (
    position   INTEGER PRIMARY KEY AUTOINCREMENT,
    id         TEXT NOT NULL UNIQUE,
    group_name TEXT NOT NULL,
    state      INTEGER NOT NULL,
    session    BLOB NOT NULL, -- a bulkhead.gateway.v1.Session
    owed       TEXT CHECK (owed IN ('stop', 'delete')), -- what the other services have yet to do
    -- The last item of each queue, and the size of what is stored.
    inbound      INTEGER NOT NULL DEFAULT 0,
    outbound     INTEGER NOT NULL DEFAULT 0,
    transcript   INTEGER NOT NULL DEFAULT 0,
    queued_bytes INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE TABLE queue_items (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    queue      INTEGER NOT NULL,
    sequence   INTEGER NOT NULL,
    sealed     BLOB NOT NULL,
    PRIMARY KEY (session_id, queue, sequence)
) STRICT;

-- Chat messages that the agent has yet to finish answering.
CREATE TABLE open_turns (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    message    INTEGER NOT NULL,
    PRIMARY KEY (session_id, message)
) STRICT;

-- Agents' requests whose changes were pending when last reported.
CREATE TABLE awaited_changes (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    request    INTEGER NOT NULL,
    change_id  TEXT NOT NULL REFERENCES changes (id),
    PRIMARY KEY (session_id, request)
) STRICT;
