CREATE TABLE IF NOT EXISTS "{namespace}_schema" (
    version INTEGER PRIMARY KEY
);

CREATE TABLE IF NOT EXISTS "{namespace}_records" (
    id         TEXT NOT NULL,
    kind       TEXT NOT NULL,
    queue      TEXT NOT NULL,
    due_at     INTEGER NOT NULL,
    expires_at INTEGER,
    token      INTEGER NOT NULL,
    body       BLOB NOT NULL,
    PRIMARY KEY (id, kind)
);

CREATE INDEX IF NOT EXISTS "{namespace}_records_by_queue"
    ON "{namespace}_records" (queue, due_at);

CREATE INDEX IF NOT EXISTS "{namespace}_records_by_expiry"
    ON "{namespace}_records" (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS "{namespace}_parts" (
    id   TEXT NOT NULL,
    name TEXT NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (id, name)
);

INSERT OR IGNORE INTO "{namespace}_schema" VALUES (1);
