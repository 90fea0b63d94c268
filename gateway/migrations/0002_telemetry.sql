-- The span in which a change was proposed. Its decisions join that trace.
ALTER TABLE changes ADD COLUMN traceparent TEXT NOT NULL DEFAULT '';

ALTER TABLE audit_records ADD COLUMN input_tokens INTEGER GENERATED ALWAYS AS (
    iif(kind = 'model.usage' AND json_valid(record), CAST(record ->> '$.details.input_tokens' AS INTEGER), 0)
);
ALTER TABLE audit_records ADD COLUMN output_tokens INTEGER GENERATED ALWAYS AS (
    iif(kind = 'model.usage' AND json_valid(record), CAST(record ->> '$.details.output_tokens' AS INTEGER), 0)
);
CREATE INDEX audit_activity
    ON audit_records (time, kind, group_name, session_id, input_tokens, output_tokens)
    WHERE kind IN ('request.allowed', 'request.blocked', 'model.usage');
