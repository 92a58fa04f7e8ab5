-- Rows of `keys` that `saltgate fsck --repair` has set aside. Nothing else adds to it, or reads it.
CREATE TABLE quarantine (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text NOT NULL,
    state text NOT NULL,
    pem bytea NOT NULL,
    set_aside timestamptz NOT NULL DEFAULT now()
);
