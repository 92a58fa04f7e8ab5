-- At most 10,000. Whoever changes these two tables holds the lock of the fleet's row.
CREATE TABLE tokens (
    name text COLLATE "C" PRIMARY KEY,
    -- Its hash and its terms, as in a state folder.
    record bytea NOT NULL,
    -- In milliseconds since 1970.
    expires bigint NOT NULL,
    used bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 50);

-- At most 10,000 for each token. Only a use that was moved in from files can be unspent.
CREATE TABLE token_uses (
    name text COLLATE "C" NOT NULL REFERENCES tokens ON DELETE CASCADE,
    -- Of the id and the key.
    digest text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    spent boolean NOT NULL,
    PRIMARY KEY (name, digest)
);
CREATE INDEX unspent_uses ON token_uses (id) WHERE NOT spent;
