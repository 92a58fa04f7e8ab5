ALTER TABLE fleet
    -- Whether `removed` has rows.
    ADD has_removed boolean NOT NULL DEFAULT false,
    -- Who gets in without an operator, as JSON. A node with other settings accepts no new key.
    ADD policy text;

-- In microseconds since 1970, by the same clock as `revocations`.
CREATE FUNCTION micros(timestamptz) RETURNS bigint LANGUAGE sql STABLE
    AS 'SELECT (extract(epoch FROM $1) * 1000000)::bigint';
ALTER TABLE tokens ADD made bigint NOT NULL DEFAULT 0;
UPDATE tokens SET made =
    1000 * coalesce(substring(encode(record, 'escape') FROM 'created = ([0-9]{1,15})')::bigint, 0);

-- Accepted keys that were deleted by hand, until a node has logged them and asked for a rotation.
CREATE TABLE removed (
    id text NOT NULL,
    pem bytea NOT NULL,
    time bigint NOT NULL
);

CREATE FUNCTION note_removed() RETURNS trigger LANGUAGE plpgsql SET search_path = saltgate AS $$
BEGIN
    INSERT INTO removed
        SELECT id, pem, micros(clock_timestamp()) FROM changed WHERE state = 'accepted';
    IF FOUND THEN
        UPDATE fleet SET has_removed = true;
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER note_removed AFTER DELETE ON keys REFERENCING OLD TABLE AS changed
    EXECUTE FUNCTION note_removed();

CREATE OR REPLACE FUNCTION is_whole() RETURNS boolean LANGUAGE plpgsql STABLE SET search_path = saltgate AS $$
BEGIN
    RETURN to_regclass('keys_pkey') IS NOT NULL AND to_regclass('one_state_for_each_id') IS NOT NULL
        AND (SELECT count(*) = 4 FROM pg_trigger WHERE tgrelid = to_regclass('keys')
            AND tgname IN ('take_turn', 'note_insert', 'note_delete', 'note_removed')
            AND tgenabled IN ('O', 'A'));
END $$;

-- What a restore must not undo. Each node keeps a copy, and puts back the rows that are missing.
-- It holds the latest million, and all that are younger than a token.
CREATE TABLE revocations (
    -- Given out under the lock of the fleet's row.
    number bigint PRIMARY KEY,
    -- Tells a row from one that got its number after a restore.
    uid text COLLATE "C" NOT NULL UNIQUE,
    time bigint NOT NULL,
    -- The mark of the accepted key that went, in hex.
    key text COLLATE "C",
    -- As JSON.
    what text NOT NULL
);
CREATE INDEX revoked_keys ON revocations (key) WHERE key IS NOT NULL;

-- Version 1 has its revocations only in the audit log, which names keys by their fingerprints.
INSERT INTO revocations
SELECT row_number() OVER (ORDER BY at), gen_random_uuid(), at, left(replace(old, ':', ''), 32),
    '{"kind":"earlier"}'
FROM (
    SELECT micros(time::timestamptz) AS at, coalesce(
        substring(line FROM ',"replaced":"([0-9a-f:]{95})"'),
        substring(line FROM ',"fingerprint":"([0-9a-f:]{95})"')
    ) AS old
    FROM audit WHERE line LIKE '%"event":"key",%,"from":"accepted",%'
        AND time ~ '^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:.]+Z$'
) AS lines
WHERE old IS NOT NULL AND at >= (SELECT min(made) FROM tokens);
