-- The number of the last journal entry that is in `usage` and `outbox`. One row.
CREATE TABLE journal (
    last_folded INTEGER NOT NULL
) STRICT;

INSERT INTO journal VALUES (0);
