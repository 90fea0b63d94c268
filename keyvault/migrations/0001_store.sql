-- The master key that every blob here is sealed under. It has one row from the first start.
CREATE TABLE master_key (
    id        INTEGER PRIMARY KEY CHECK (id = 1),
    recipient TEXT NOT NULL
) STRICT;

-- Rows are never deleted: a deleted secret keeps a revision, which refuses older documents.
CREATE TABLE secrets (
    name     TEXT PRIMARY KEY,
    revision INTEGER NOT NULL, -- microseconds since 1970
    document BLOB NOT NULL,    -- the SHA-256 of the signed document
    origins  TEXT NOT NULL,    -- separated by spaces
    set_by   TEXT NOT NULL,
    sealed   BLOB              -- an age file; NULL once deleted
) STRICT;

-- Rows are never deleted: a session whose key was destroyed never gets another.
CREATE TABLE session_keys (
    session_id TEXT PRIMARY KEY,
    sealed     BLOB -- an age file; NULL once destroyed
) STRICT;

CREATE TABLE audit_head (
    id       INTEGER PRIMARY KEY CHECK (id = 1),
    sequence INTEGER NOT NULL,
    hash     BLOB NOT NULL
) STRICT;

INSERT INTO audit_head VALUES (1, 0, zeroblob(32));
