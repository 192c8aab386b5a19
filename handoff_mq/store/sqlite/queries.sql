-- name: columns
id, kind, queue, due_at, expiry, token, body

-- name: now
SELECT CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)

-- name: has_schema
SELECT 1 FROM sqlite_master WHERE name = '{namespace}_schema'

-- name: versions
SELECT version FROM "{namespace}_schema"

-- name: lock
-- Changes nothing, but takes the write lock, and begins a transaction where that is implicit.
DELETE FROM "{namespace}_schema" WHERE 0

-- name: token
SELECT token FROM "{namespace}_records" WHERE id = ? AND kind = ?

-- name: insert
INSERT INTO "{namespace}_records" VALUES (?, ?, ?, ?, ?, ?, ?, 2) ON CONFLICT DO NOTHING

-- name: update
UPDATE "{namespace}_records"
SET queue = ?3, due_at = ?4, expiry = ?5, token = ?6, body = iif(length(?7), ?7, body)
WHERE id = ?1 AND kind = ?2 AND token = ?8

-- name: put_part
INSERT INTO "{namespace}_parts" VALUES (?, ?, ?)
ON CONFLICT (id, name) DO UPDATE SET data = excluded.data

-- name: drop_part
DELETE FROM "{namespace}_parts" WHERE id = ? AND name = ?

-- name: erase_records
DELETE FROM "{namespace}_records" WHERE id IN (SELECT value FROM json_each(?))

-- name: erase_parts
DELETE FROM "{namespace}_parts" WHERE id IN (SELECT value FROM json_each(?))

-- name: claim
UPDATE "{namespace}_records"
SET queue = :target, due_at = :now + :lease, expiry = NULL, token = :token
WHERE rowid IN (
    SELECT rowid FROM "{namespace}_records"
    WHERE queue = :source AND due_at <= :now
    ORDER BY due_at LIMIT :limit
)
RETURNING {columns}

-- name: renew
UPDATE "{namespace}_records" SET due_at = ?4 WHERE id = ?1 AND kind = ?2 AND token = ?3

-- name: read
SELECT {columns} FROM "{namespace}_records" WHERE id IN (SELECT value FROM json_each(?))

-- name: tokens
SELECT coalesce((
    SELECT token FROM "{namespace}_records"
    WHERE id = json_extract(wanted.value, '$[0]') AND kind = json_extract(wanted.value, '$[1]')
), 0)
FROM json_each(?) AS wanted ORDER BY wanted.key

-- name: scan
SELECT {columns} FROM "{namespace}_records"
WHERE queue = ?1 AND due_at BETWEEN ?2 AND ?4 AND (due_at, id) > (?2, ?3)
ORDER BY due_at, id LIMIT ?5

-- name: newest
SELECT {columns} FROM "{namespace}_records" WHERE queue = ? ORDER BY due_at DESC LIMIT ?

-- name: overdue
SELECT {columns} FROM "{namespace}_records" WHERE expiry <= ? ORDER BY expiry LIMIT ?

-- name: heads
-- Hops along the index from each queue to the next, and so reads one row of each.
WITH RECURSIVE queues (name) AS (
    SELECT min(queue) FROM "{namespace}_records" WHERE queue >= :prefix AND queue < :prefix || '~'
    UNION ALL
    SELECT (
        SELECT min(queue) FROM "{namespace}_records" WHERE queue > name AND queue < :prefix || '~'
    )
    FROM queues WHERE name IS NOT NULL
)
SELECT name, (SELECT min(due_at) FROM "{namespace}_records" WHERE queue = name)
FROM queues WHERE name IS NOT NULL
UNION ALL
SELECT NULL, min(expiry) FROM "{namespace}_records" WHERE expiry IS NOT NULL

-- name: count
SELECT count(*) FROM (SELECT 1 FROM "{namespace}_records" WHERE queue = ? AND due_at <= ? LIMIT ?)

-- name: part_names
SELECT name FROM "{namespace}_parts" WHERE id = ?1 AND name >= ?2 AND name < ?2 || '~'

-- name: labelled
SELECT name, id FROM "{namespace}_parts" INDEXED BY "{namespace}_parts_by_label"
WHERE name >= ?1 AND (name, id) < (?2, ?3) AND substr(name, 1, 6) = 'label:'
ORDER BY name DESC, id DESC LIMIT ?4

-- name: load
SELECT (
    SELECT data FROM "{namespace}_parts"
    WHERE id = json_extract(wanted.value, '$[0]') AND name = json_extract(wanted.value, '$[1]')
)
FROM json_each(?) AS wanted ORDER BY wanted.key

-- name: destroy
DROP TABLE IF EXISTS "{namespace}_format_1";
DROP TABLE IF EXISTS "{namespace}_parts";
DROP TABLE IF EXISTS "{namespace}_records";
DROP TABLE IF EXISTS "{namespace}_schema";
