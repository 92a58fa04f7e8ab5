-- How many bytes each stream of the audit log has ever been given. A writer holds its row until it
-- commits, so lines commit in the order of their places.
CREATE TABLE audit_streams (
    stream text PRIMARY KEY,
    length bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 10);
INSERT INTO audit_streams VALUES ('operators'), ('admissions'), ('attempts');

-- At most the latest 128 MiB of each stream.
CREATE TABLE audit (
    stream text COLLATE "C" NOT NULL,
    -- Where the line would start if its stream were one file.
    place bigint NOT NULL,
    time text COLLATE "C" NOT NULL,
    line text NOT NULL,
    PRIMARY KEY (stream, place)
);
