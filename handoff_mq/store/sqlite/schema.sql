CREATE TABLE IF NOT EXISTS "{namespace}_schema" (
    version INTEGER PRIMARY KEY
);

CREATE TABLE IF NOT EXISTS "{namespace}_records" (
    id         TEXT NOT NULL,
    kind       TEXT NOT NULL,
    queue      TEXT NOT NULL,
    due_at     INTEGER NOT NULL,
    expiry     INTEGER,
    token      INTEGER NOT NULL,
    body       BLOB NOT NULL,
    -- Each insert names its format, so that a process of another release cannot add a row.
    format     INTEGER NOT NULL CHECK (format = 2),
    PRIMARY KEY (id, kind)
);

CREATE INDEX IF NOT EXISTS "{namespace}_records_by_queue"
    ON "{namespace}_records" (queue, due_at);

CREATE INDEX IF NOT EXISTS "{namespace}_records_by_expiry"
    ON "{namespace}_records" (expiry) WHERE expiry IS NOT NULL;

CREATE TABLE IF NOT EXISTS "{namespace}_parts" (
    id   TEXT NOT NULL,
    name TEXT NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (id, name)
);

CREATE INDEX IF NOT EXISTS "{namespace}_parts_by_label"
    ON "{namespace}_parts" (name, id) WHERE substr(name, 1, 6) = 'label:';

INSERT OR IGNORE INTO "{namespace}_schema" VALUES (2);
