-- name: is_old
SELECT 1 FROM "{namespace}_schema" WHERE version = 1

-- name: is_fenced
SELECT 1 FROM sqlite_master WHERE name = '{namespace}_format_1'

-- name: heartbeats
SELECT * FROM "{namespace}_records" WHERE queue = ? AND due_at > ?

-- name: attached
-- Each view, trigger, index and table whose definition names the table, but for our own.
SELECT type || ' ' || name FROM sqlite_master
WHERE lower(sql) || ' ' GLOB '*[^a-z0-9_-]{namespace}_records[^a-z0-9_-]*' AND name NOT IN (
    '{namespace}_records', '{namespace}_records_by_queue', '{namespace}_records_by_expiry'
)
ORDER BY 1

-- name: set_aside
-- The new table takes this one's name. It has other columns, so older statements fail on it.
DROP INDEX "{namespace}_records_by_queue";
DROP INDEX "{namespace}_records_by_expiry";
ALTER TABLE "{namespace}_records" RENAME TO "{namespace}_format_1";

-- name: count
SELECT count(*) FROM "{namespace}_format_1"

-- name: take
-- In the order of their keys, so that each batch writes few pages of the new table's index.
DELETE FROM "{namespace}_format_1"
WHERE rowid IN (SELECT rowid FROM "{namespace}_format_1" ORDER BY id, kind LIMIT ?)
RETURNING *

-- name: finish
DROP TABLE IF EXISTS "{namespace}_format_1";
DELETE FROM "{namespace}_schema" WHERE version = 1;
