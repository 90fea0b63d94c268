-- Audit events that the gateway has yet to store.
CREATE TABLE outbox (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    event    BLOB NOT NULL -- a bulkhead.enforcer.v1.Event
) STRICT;

INSERT INTO sqlite_sequence (name, seq) VALUES ('outbox', 0);
