CREATE TABLE format (version integer NOT NULL);
INSERT INTO format VALUES (1);

-- One row. Whoever changes keys or rotates holds its lock, so all such changes have one order.
CREATE TABLE fleet (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    identity text NOT NULL DEFAULT gen_random_uuid(),
    -- The fingerprint of the master key, from the first node on.
    master text,
    -- The keys that minions get are derived from these and the private master key.
    session_seed bytea,
    publish_seed bytea,
    rotated_at timestamptz NOT NULL DEFAULT now(),
    rotated_for text,
    rotation_owed boolean NOT NULL DEFAULT false,
    last_change bigint NOT NULL DEFAULT 0,
    accepted bigint NOT NULL DEFAULT 0,
    pending bigint NOT NULL DEFAULT 0,
    rejected bigint NOT NULL DEFAULT 0,
    denied bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 10);
INSERT INTO fleet DEFAULT VALUES;

-- A row never changes. A key that moves gets a new one, with a new version.
CREATE TABLE keys (
    id text COLLATE "C" NOT NULL CHECK (octet_length(id) BETWEEN 1 AND 255),
    state text NOT NULL CHECK (state IN ('accepted', 'pending', 'rejected', 'denied')),
    pem bytea NOT NULL CHECK (octet_length(pem) <= 65536),
    version bigint GENERATED ALWAYS AS IDENTITY,
    written timestamptz NOT NULL DEFAULT now(),
    placed timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (id, state)
);
CREATE UNIQUE INDEX one_state_for_each_id ON keys (id) WHERE state <> 'denied';
CREATE INDEX newest_pending ON keys (written) WHERE state = 'pending';

-- The ids of the latest 100,000 changes, numbered without a gap, for nodes to drop from their caches.
CREATE TABLE changes (
    number bigint PRIMARY KEY,
    id text NOT NULL,
    revoked boolean NOT NULL
);

-- Triggers keep `changes` and the counts, so that nodes follow any writer, psql too.
CREATE FUNCTION take_turn() RETURNS trigger LANGUAGE plpgsql SET search_path = saltgate AS $$
BEGIN
    IF TG_OP NOT IN ('INSERT', 'DELETE') THEN
        RAISE 'saltgate.keys takes only INSERT and DELETE';
    END IF;
    PERFORM FROM fleet FOR UPDATE;
    RETURN NULL;
END $$;

CREATE FUNCTION note_changes() RETURNS trigger LANGUAGE plpgsql SET search_path = saltgate AS $$
DECLARE
    step integer := CASE TG_OP WHEN 'INSERT' THEN 1 ELSE -1 END;
    latest bigint;
BEGIN
    INSERT INTO changes
        SELECT last_change + row_number() OVER (), id, step < 0 AND state = 'accepted'
        FROM changed, fleet;
    IF FOUND THEN
        UPDATE fleet SET (last_change, accepted, pending, rejected, denied) = (
            SELECT last_change + count(*),
                accepted + step * count(*) FILTER (WHERE state = 'accepted'),
                pending + step * count(*) FILTER (WHERE state = 'pending'),
                rejected + step * count(*) FILTER (WHERE state = 'rejected'),
                denied + step * count(*) FILTER (WHERE state = 'denied')
            FROM changed
        ) RETURNING last_change INTO latest;
        DELETE FROM changes WHERE number <= latest - 100000;
        NOTIFY saltgate;
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER take_turn BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON keys
    EXECUTE FUNCTION take_turn();
CREATE TRIGGER note_insert AFTER INSERT ON keys REFERENCING NEW TABLE AS changed
    EXECUTE FUNCTION note_changes();
CREATE TRIGGER note_delete AFTER DELETE ON keys REFERENCING OLD TABLE AS changed
    EXECUTE FUNCTION note_changes();

-- Nodes serve only while this holds. A restore fills `fleet` before `keys`, and makes these last.
CREATE FUNCTION is_whole() RETURNS boolean LANGUAGE plpgsql STABLE SET search_path = saltgate AS $$
BEGIN
    RETURN to_regclass('keys_pkey') IS NOT NULL AND to_regclass('one_state_for_each_id') IS NOT NULL
        AND (SELECT count(*) = 3 FROM pg_trigger WHERE tgrelid = to_regclass('keys')
            AND tgname IN ('take_turn', 'note_insert', 'note_delete') AND tgenabled IN ('O', 'A'));
END $$;

-- The requests that any node has opened, until they are too old to be replayed.
CREATE TABLE requests (mark bytea PRIMARY KEY, expires timestamptz NOT NULL);
CREATE INDEX ON requests (expires);

CREATE TABLE documents (name text PRIMARY KEY, content bytea NOT NULL);
