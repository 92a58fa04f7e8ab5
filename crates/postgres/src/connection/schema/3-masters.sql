-- The stock masters whose key folders mirror `keys`. One stays until it is moved out or forgotten,
-- since it serves minions even while it cannot reach the database.
CREATE TABLE masters (
    -- Random, and also in that master's state folder.
    uid text COLLATE "C" PRIMARY KEY,
    name text COLLATE "C" NOT NULL,
    -- As in `fleet.master`. Masters with keys of their own share the one that signs those.
    master_key text,
    signing_key text,
    -- Its latest number in `serving`.
    node integer,
    seen timestamptz NOT NULL DEFAULT now(),
    -- How many of its key files went at once, and wait for an operator's choice.
    missing bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 10);

-- Empty for a node that is in front of no stock master.
ALTER TABLE sightings ADD master text COLLATE "C" NOT NULL DEFAULT '',
    DROP CONSTRAINT sightings_pkey, ADD PRIMARY KEY (id, address, outcome, fingerprint, master);
