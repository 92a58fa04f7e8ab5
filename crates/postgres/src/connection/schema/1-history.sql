-- One row: how many sightings there are of each kind. Whoever writes the history holds its lock.
CREATE TABLE history (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    others bigint NOT NULL DEFAULT 0,
    admitted bigint NOT NULL DEFAULT 0
);
INSERT INTO history DEFAULT VALUES;

-- Times are microseconds since 1970, by this server's clock. No index holds a column that changes,
-- and a page has room for a second version of all its rows, so a repeat touches that page alone.
CREATE TABLE sightings (
    first bigint NOT NULL,
    last bigint NOT NULL,
    count bigint NOT NULL,
    version smallint,
    admitted boolean NOT NULL,
    id text COLLATE "C" NOT NULL,
    address inet NOT NULL,
    outcome text COLLATE "C" NOT NULL,
    -- Empty if there was no key.
    fingerprint bytea NOT NULL,
    transport text NOT NULL,
    reason bytea,
    PRIMARY KEY (id, address, outcome, fingerprint)
) WITH (fillfactor = 45);
CREATE INDEX strangers ON sightings (admitted) WHERE NOT admitted;

-- The stretches of time that every serving node recorded. Only the latest grows.
CREATE TABLE watches (start bigint PRIMARY KEY, until bigint NOT NULL);

-- How far each node has written its sightings. The next writer removes a node that has left.
CREATE TABLE recorders (node integer PRIMARY KEY, until bigint NOT NULL);

-- A node serves only while it listens for changes, and that connection holds a lock with its number.
CREATE VIEW serving AS
    SELECT objid::integer AS node, pid FROM pg_locks
    WHERE locktype = 'advisory' AND classid = 1935764596 AND objsubid = 2
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
