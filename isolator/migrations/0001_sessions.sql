-- A removed session keeps its row, with no record, so that its id is never minted again.
CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    record TEXT,
    running INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE INDEX live_sessions ON sessions (running) WHERE record IS NOT NULL;
