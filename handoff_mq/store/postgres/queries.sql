-- name: columns
id, kind, queue, due_at, expiry, token, body

-- name: claimed
record.id, record.kind, queue, record.due_at, expiry, token, body

-- name: now
SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint

-- name: has_schema
-- This avoids to_regclass, whose cache can still say no after another process made the tables.
SELECT EXISTS (
    SELECT FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relname = '{namespace}_schema' AND nspname = ANY (current_schemas(false))
)

-- name: homes
-- Every schema that has our tables, quoted and bare, and whether they are surely committed.
SELECT quote_ident(nspname), nspname::text, age(pg_class.xmin) > 0
FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE relname = '{namespace}_schema' AND relkind = 'r' ORDER BY nspname

-- name: role
SELECT quote_ident(current_user) AS name, quote_ident(current_schema()) AS schema,
    coalesce(has_schema_privilege(current_schema(), 'CREATE'), false) AS can_create

-- name: missing_grants
SELECT string_agg(privilege, ', ') || ' ON ' || relnamespace::regnamespace || '.'
    || quote_ident(relname)
FROM pg_class, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS privilege
WHERE (
    relname IN ('{namespace}_records', '{namespace}_parts')
    OR relname = '{namespace}_schema' AND privilege = 'SELECT'
) AND pg_table_is_visible(oid) AND NOT has_table_privilege(oid, privilege)
GROUP BY relnamespace, relname
UNION ALL
SELECT 'EXECUTE ON FUNCTION ' || pronamespace::regnamespace || '.' || quote_ident(proname)
FROM pg_proc
WHERE proname = '{namespace}_write' AND pg_function_is_visible(oid)
    AND NOT has_function_privilege(oid, 'EXECUTE')

-- name: has_default_session
-- Whether a caller's connection still has the role and the search path that it would log in with.
SELECT current_user = session_user, source NOT IN ('client', 'session')
FROM pg_settings WHERE name = 'search_path'

-- name: horizon
-- Whatever keeps PostgreSQL from removing dead rows in this database, the oldest first.
-- Only a member of pg_read_all_stats sees when another role's transaction began.
SELECT holder, remedy, xid::text, age(xid) AS transactions,
    extract(epoch FROM clock_timestamp() - since)::float8 AS seconds
FROM (
    SELECT format('the transaction of pid %s (application %L)', pid, application_name),
        format('let it finish, or run SELECT pg_terminate_backend(%s)', pid),
        CASE WHEN age(backend_xid) > coalesce(age(backend_xmin), -1) THEN backend_xid
            ELSE backend_xmin END,
        xact_start
    FROM pg_stat_activity
    WHERE (datname = current_database() OR datname IS NULL) AND pid <> pg_backend_pid()
        AND usesysid IS NOT NULL AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
    UNION ALL
    SELECT format('the replication slot %L', slot_name),
        format('let its standby catch up, or run SELECT pg_drop_replication_slot(%L)', slot_name),
        xmin, NULL
    FROM pg_replication_slots
    UNION ALL
    SELECT format('the prepared transaction %L', gid),
        format('run COMMIT PREPARED %1$L or ROLLBACK PREPARED %1$L', gid), transaction, prepared
    FROM pg_prepared_xacts WHERE database = current_database()
) AS held (holder, remedy, xid, since)
WHERE xid IS NOT NULL ORDER BY transactions DESC, seconds DESC NULLS LAST LIMIT 5

-- name: versions
SELECT ARRAY(SELECT version FROM "{namespace}_schema")

-- name: lock_schema
SELECT pg_advisory_xact_lock(hashtext('handoff_mq {namespace}'))

-- name: identity
-- Tells a database from its copies and its replicas, and needs no privilege.
SELECT current_database() || ' on the server started at '
    || extract(epoch FROM pg_postmaster_start_time())::text

-- name: home
SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = '"{namespace}_records"'::regclass

-- name: durably
-- Makes this transaction wait for the disk, and keeps any stronger setting. As part of a statement
-- that writes, it costs no round trip, and a pooler cannot lose it.
set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)

-- name: write_durably
{write}, {durably}

-- name: write
SELECT "{namespace}_write"(
    2,
    $1::text::integer[], $2::text::text[], $3::text::text[], $4::text::text[], $5::text::bigint[],
    $6::text::bigint[], $7::text::bigint[], $8::bytea[], $9::text::bigint[], $10::text::integer[],
    $11::text::text[], $12::text::text[], $13::bytea[], $14::text::integer[], $15::text::text[],
    $16::text
)

-- name: plain_inserted
-- This and the next three are the clauses of a plain write, which has those that its batch needs.
-- Each change has a lead row that guards it, and may add rows and parts. Each $ is numbered in turn.
inserted AS (
    INSERT INTO "{namespace}_records"
    SELECT id, kind, queue, due_at, expiry, token, substring($::bytea FROM start FOR size), 2
    FROM unnest(
        $::text::text[], $::text::text[], $::text::text[], $::text::bigint[], $::text::bigint[],
        $::text::bigint[], $::text::int[], $::text::int[]
    ) AS lead (id, kind, queue, due_at, expiry, token, start, size)
    ON CONFLICT DO NOTHING RETURNING id
)

-- name: plain_updated
updated AS (
    UPDATE "{namespace}_records" AS record
    SET queue = lead.queue, due_at = lead.due_at, expiry = lead.expiry, token = lead.token,
        body = coalesce(nullif(substring($::bytea FROM start FOR size), ''), record.body)
    FROM unnest(
        $::text::bigint[], $::text::text[], $::text::text[], $::text::text[], $::text::bigint[],
        $::text::bigint[], $::text::bigint[], $::text::int[], $::text::int[]
    ) AS lead (expect, id, kind, queue, due_at, expiry, token, start, size)
    WHERE record.id = lead.id AND record.kind = lead.kind AND record.token = lead.expect
    RETURNING record.id
)

-- name: plain_added
-- A row that exists already is an error.
added AS (
    INSERT INTO "{namespace}_records"
    SELECT id, kind, queue, due_at, expiry, token, substring($::bytea FROM start FOR size), 2
    FROM unnest(
        $::text::text[], $::text::text[], $::text::text[], $::text::text[], $::text::bigint[],
        $::text::bigint[], $::text::bigint[], $::text::int[], $::text::int[]
    ) AS added (lead, id, kind, queue, due_at, expiry, token, start, size)
    WHERE (lead IN (SELECT id FROM held)) IS TRUE -- IS TRUE makes the planner hash the ids.
)

-- name: plain_parts
parts AS (
    INSERT INTO "{namespace}_parts"
    SELECT id, name, substring($::bytea FROM start FOR size) FROM unnest(
        $::text::text[], $::text::text[], $::text::text[], $::text::int[], $::text::int[]
    ) AS part (lead, id, name, start, size)
    WHERE (lead IN (SELECT id FROM held)) IS TRUE
    ON CONFLICT (id, name) DO UPDATE SET data = excluded.data
)

-- name: plain_result
-- The ids of the leads that held.
SELECT coalesce(array_agg(id), '{}'), {durably} FROM held

-- name: write_send
-- The commonest write in a caller's transaction: one new row, with its state and its labels.
WITH inserted AS (
    INSERT INTO "{namespace}_records"
    VALUES ($1::text, $2::text, $3::text, $4::bigint, $5::bigint, $6::bigint, $7::bytea, 2)
    ON CONFLICT DO NOTHING RETURNING id
)
INSERT INTO "{namespace}_parts"
SELECT id, $8::text, $9::bytea FROM inserted
UNION ALL SELECT id, unnest($10::text::text[]), '' FROM inserted
ON CONFLICT (id, name) DO UPDATE SET data = excluded.data
RETURNING true

-- name: claim
-- A claim that need not be durable commits without waiting for the disk.
WITH clock AS MATERIALIZED (
    SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint AS now,
        CASE WHEN $6::boolean THEN {durably} ELSE set_config('synchronous_commit', 'off', true) END
), taken AS MATERIALIZED (
    SELECT due.id, due.kind, take.target
    FROM unnest($1::text[], $2::text[], $3::integer[]) AS take (source, target, most),
    LATERAL (
        SELECT id, kind FROM "{namespace}_records"
        WHERE queue = take.source AND due_at <= (SELECT now FROM clock)
        ORDER BY due_at LIMIT take.most
        FOR UPDATE SKIP LOCKED
    ) AS due
)
UPDATE "{namespace}_records" AS record
SET queue = taken.target, due_at = (SELECT now FROM clock) + $5::bigint, expiry = NULL,
    token = $4::bigint
FROM taken WHERE record.id = taken.id AND record.kind = taken.kind
RETURNING {claimed}

-- name: claim_from
-- Like claim, but starts at a bookmark in each queue. It adds each row's old queue and due time.
WITH clock AS MATERIALIZED (
    SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint AS now,
        CASE WHEN $6::boolean THEN {durably} ELSE set_config('synchronous_commit', 'off', true) END
), taken AS MATERIALIZED (
    SELECT due.id, due.kind, due.due_at, take.source, take.target
    FROM unnest($1::text[], $2::text[], $3::integer[], $7::bigint[])
        AS take (source, target, most, start),
    LATERAL (
        SELECT id, kind, due_at FROM "{namespace}_records"
        WHERE queue = take.source AND due_at BETWEEN take.start AND (SELECT now FROM clock)
        ORDER BY due_at LIMIT take.most
        FOR UPDATE SKIP LOCKED
    ) AS due
)
UPDATE "{namespace}_records" AS record
SET queue = taken.target, due_at = (SELECT now FROM clock) + $5::bigint, expiry = NULL,
    token = $4::bigint
FROM taken WHERE record.id = taken.id AND record.kind = taken.kind
RETURNING {claimed}, taken.source, taken.due_at

-- name: renew
WITH held AS MATERIALIZED (
    SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[]) WITH ORDINALITY
        AS held (id, kind, token, number)
), unlocked AS MATERIALIZED (
    SELECT record.id, record.kind FROM held
    JOIN "{namespace}_records" AS record USING (id, kind, token)
    FOR UPDATE OF record SKIP LOCKED
), renewed AS (
    UPDATE "{namespace}_records" AS record
    SET due_at = (extract(epoch FROM clock_timestamp()) * 1000)::bigint + $4::bigint
    FROM unlocked WHERE record.id = unlocked.id AND record.kind = unlocked.kind
)
SELECT record.id IS NOT NULL, {durably} FROM held
LEFT JOIN "{namespace}_records" AS record USING (id, kind, token)
ORDER BY number

-- name: read
SELECT {columns} FROM "{namespace}_records" WHERE id = ANY ((SELECT $1::text::text[])::text[])

-- name: tokens
SELECT ARRAY(
    SELECT coalesce(
        (SELECT token FROM "{namespace}_records" WHERE id = wanted.id AND kind = wanted.kind), 0
    )
    FROM unnest($1::text::text[], $2::text::text[]) WITH ORDINALITY AS wanted (id, kind, number)
    ORDER BY number
)

-- name: scan
SELECT {columns} FROM "{namespace}_records"
WHERE queue = $1 AND due_at BETWEEN $2 AND $4 AND (due_at > $2 OR id > $3)
ORDER BY due_at, id LIMIT $5

-- name: newest
SELECT {columns} FROM "{namespace}_records" WHERE queue = $1 ORDER BY due_at DESC LIMIT $2

-- name: overdue
SELECT {columns} FROM "{namespace}_records"
WHERE expiry <= (SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint)
ORDER BY expiry LIMIT $1

-- name: heads
-- Hops along the index from each queue to the next, and so reads one row of each.
WITH RECURSIVE heads AS (
    (
        SELECT queue, due_at FROM "{namespace}_records"
        WHERE queue >= $1 AND queue < $1 || '~' ORDER BY queue, due_at LIMIT 1
    )
    UNION ALL
    SELECT next.* FROM heads, LATERAL (
        SELECT queue, due_at FROM "{namespace}_records"
        WHERE queue > heads.queue AND queue < $1 || '~' ORDER BY queue, due_at LIMIT 1
    ) AS next
)
SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint,
    (SELECT min(expiry) FROM "{namespace}_records"),
    array_agg(queue), array_agg(due_at)
FROM heads

-- name: heads_between
-- Like heads, but reads only the given queues, from a bookmark in each to the end of the round.
SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint,
    (SELECT min(expiry) FROM "{namespace}_records" WHERE expiry BETWEEN $3 AND $4),
    array_agg(known.queue), array_agg(head.due_at)
FROM unnest($1::text[], $2::bigint[]) AS known (queue, start), LATERAL (
    SELECT due_at FROM "{namespace}_records"
    WHERE queue = known.queue AND due_at BETWEEN known.start AND $4 ORDER BY due_at LIMIT 1
) AS head

-- name: count
SELECT (
    SELECT count(*) FROM (
        SELECT FROM "{namespace}_records" WHERE queue = wanted.queue AND due_at <= $2 LIMIT $3
    ) AS counted
)
FROM unnest($1::text[]) WITH ORDINALITY AS wanted (queue, number) ORDER BY number

-- name: part_names
SELECT name FROM "{namespace}_parts" WHERE id = $1 AND name >= $2 AND name < $2 || '~'

-- name: labelled
SELECT name, id FROM "{namespace}_parts"
WHERE name >= $1 AND (name, id) < ($2, $3) AND substr(name, 1, 6) = 'label:'
ORDER BY name DESC, id DESC LIMIT $4

-- name: load
SELECT (SELECT data FROM "{namespace}_parts" WHERE id = wanted.id AND name = wanted.name)
FROM unnest($1::text::text[], $2::text::text[]) WITH ORDINALITY AS wanted (id, name, number)
ORDER BY number

-- name: announce
-- A notifying commit holds a lock that the whole server shares, so it must not wait for the disk.
SELECT set_config('synchronous_commit', 'off', true), pg_notify('{namespace}_wake', $1)


-- name: destroy
DROP FUNCTION IF EXISTS "{namespace}_write";
DROP TABLE IF EXISTS
    "{namespace}_format_1", "{namespace}_parts", "{namespace}_records", "{namespace}_schema";
