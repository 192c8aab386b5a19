-- name: without_limits
SET LOCAL lock_timeout = 0;
SET LOCAL statement_timeout = 0;

-- name: limit_lock_waits
-- A long wait for a table's lock would hold up every query behind it. But autovacuum gives way only
-- to one that has lasted for deadlock_timeout.
SELECT set_config('lock_timeout', (2 * setting::int)::text, true)
FROM pg_settings WHERE name = 'deadlock_timeout'

-- name: heartbeats
SELECT * FROM "{namespace}_records" WHERE queue = $1 AND due_at > $2

-- name: attached
-- Views, triggers, policies, publications and the like. Ours are the key and the two indexes.
SELECT pg_describe_object(classid, objid, 0) FROM pg_depend
WHERE deptype <> 'i' AND (refclassid, refobjid) IN (
    ('pg_class'::regclass, '"{namespace}_records"'::regclass::oid),
    ('pg_proc'::regclass, '"{namespace}_write"'::regproc::oid)
) AND (classid, objid) NOT IN (
    SELECT tableoid, oid FROM pg_constraint WHERE contype IN ('p', 'n')
    UNION ALL
    SELECT tableoid, oid FROM pg_class
    WHERE relname IN ('{namespace}_records_by_queue', '{namespace}_records_by_expiry')
)
UNION
SELECT 'the grants on the column ' || attname FROM pg_attribute
WHERE attrelid = '"{namespace}_records"'::regclass AND cardinality(attacl) > 0
UNION
SELECT 'row security' FROM pg_class WHERE oid = '"{namespace}_records"'::regclass AND relrowsecurity
ORDER BY 1

-- name: set_aside
-- The new table takes this one's name. It has other columns, so older statements fail on it.
ALTER TABLE "{namespace}_records" RENAME TO "{namespace}_format_1";
ALTER FUNCTION "{namespace}_write" RENAME TO "{namespace}_format_1";
DO $$
DECLARE
    primary_key regclass := (
        SELECT indexrelid FROM pg_index
        WHERE indrelid = '"{namespace}_format_1"'::regclass AND indisprimary
    );
BEGIN
    EXECUTE format('ALTER INDEX %s RENAME TO "{namespace}_format_1_pkey"', primary_key);
END $$;
DROP INDEX "{namespace}_records_by_queue", "{namespace}_records_by_expiry";

-- name: hand_over
-- Gives the new table and function the owners and grants of the old, in place of the defaults.
DO $$
DECLARE
    object record;
    given record;
BEGIN
    FOR object IN
        SELECT 'TABLE "{namespace}_records"' AS name, old.relowner AS owner,
            coalesce(old.relacl, acldefault('r', old.relowner)) AS acl, new.relacl AS defaults
        FROM pg_class AS old, pg_class AS new
        WHERE old.oid = '"{namespace}_format_1"'::regclass
            AND new.oid = '"{namespace}_records"'::regclass
        UNION ALL
        SELECT 'FUNCTION "{namespace}_write"', old.proowner,
            coalesce(old.proacl, acldefault('f', old.proowner)), new.proacl
        FROM pg_proc AS old, pg_proc AS new
        WHERE old.oid = '"{namespace}_format_1"'::regproc
            AND new.oid = '"{namespace}_write"'::regproc
    LOOP
        EXECUTE format('ALTER %s OWNER TO %s', object.name, object.owner::regrole);
        EXECUTE format('REVOKE ALL ON %s FROM PUBLIC', object.name);
        FOR given IN SELECT * FROM aclexplode(object.defaults) WHERE grantee <> 0 LOOP
            EXECUTE format('REVOKE ALL ON %s FROM %s', object.name, given.grantee::regrole);
        END LOOP;
        FOR given IN SELECT * FROM aclexplode(object.acl) LOOP
            EXECUTE format(
                'GRANT %s ON %s TO %s %s', given.privilege_type, object.name,
                CASE WHEN given.grantee = 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END,
                CASE WHEN given.is_grantable THEN 'WITH GRANT OPTION' END
            );
        END LOOP;
    END LOOP;
END $$;
DROP FUNCTION "{namespace}_format_1";

-- name: count
SELECT count(*) FROM "{namespace}_format_1"

-- name: take
DELETE FROM "{namespace}_format_1" WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM "{namespace}_format_1" WHERE (id, kind) > ($1, $2) ORDER BY id, kind LIMIT $3
))
RETURNING *

-- name: finish
DROP TABLE "{namespace}_format_1";
DELETE FROM "{namespace}_schema" WHERE version = 1;
ANALYZE "{namespace}_records";
