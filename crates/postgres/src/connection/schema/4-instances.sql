-- The machines that have joined on a proof, by hashes. About the last million stay.
CREATE TABLE instances (
    instance bytea PRIMARY KEY,
    -- Of the join that admitted it.
    scope bytea NOT NULL,
    -- Of the id and the key.
    holder bytea NOT NULL,
    -- When its proof was made, in seconds since 1970.
    issued bigint NOT NULL,
    number bigint NOT NULL GENERATED ALWAYS AS IDENTITY
);
CREATE INDEX ON instances (holder);
CREATE INDEX ON instances (number);
