-- name: without_limits
SET LOCAL lock_timeout = 0;
SET LOCAL statement_timeout = 0;

-- name: heartbeats
SELECT * FROM "{namespace}_records" WHERE queue = $1 AND due_at > $2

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
-- Gives the new table and function the owners and grants of the old.
DO $$
DECLARE
    old record;
    given record;
BEGIN
    FOR old IN
        SELECT 'TABLE "{namespace}_records"' AS new, relowner AS owner, relacl AS acl
        FROM pg_class WHERE oid = '"{namespace}_format_1"'::regclass
        UNION ALL
        SELECT 'FUNCTION "{namespace}_write"', proowner, coalesce(proacl, acldefault('f', proowner))
        FROM pg_proc WHERE oid = '"{namespace}_format_1"'::regproc
    LOOP
        EXECUTE format('ALTER %s OWNER TO %s', old.new, old.owner::regrole);
        FOR given IN SELECT * FROM aclexplode(old.acl) LOOP
            EXECUTE format(
                'GRANT %s ON %s TO %s %s', given.privilege_type, old.new,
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
