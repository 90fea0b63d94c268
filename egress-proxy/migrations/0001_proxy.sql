-- Sessions whose sockets are served, and are bound again after a restart.
CREATE TABLE sessions (
    id         TEXT PRIMARY KEY,
    group_name TEXT NOT NULL
) STRICT;

-- Model use. A call adds its estimate before it is sent and corrects it afterwards, so a call
-- that a crash interrupts stays charged.
CREATE TABLE usage (
    session_id         TEXT NOT NULL,
    day                INTEGER NOT NULL, -- UTC days since 1970
    model              TEXT NOT NULL,
    group_name         TEXT NOT NULL,
    requests           INTEGER NOT NULL,
    estimated_requests INTEGER NOT NULL,
    input_tokens       INTEGER NOT NULL,
    output_tokens      INTEGER NOT NULL,
    -- The session's rate window at this row's latest call.
    window_start       INTEGER NOT NULL, -- seconds since 1970
    window_calls       INTEGER NOT NULL,
    PRIMARY KEY (session_id, day, model)
) STRICT, WITHOUT ROWID;
