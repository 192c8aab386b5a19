CREATE TABLE IF NOT EXISTS "{namespace}_schema" (
    version integer PRIMARY KEY
);

CREATE TABLE "{namespace}_records" (
    id         text COLLATE "C" NOT NULL,
    kind       text COLLATE "C" NOT NULL,
    queue      text COLLATE "C" NOT NULL,
    due_at     bigint NOT NULL,
    expiry     bigint,
    token      bigint NOT NULL,
    body       bytea NOT NULL,
    -- Each insert names its format, so that a process of another release cannot add a row.
    format     smallint NOT NULL CHECK (format = 2),
    PRIMARY KEY (id, kind)
) WITH (
    -- Each move leaves a dead entry at the head of a queue. Vacuum by their number, because a
    -- share of the table would grow with the finished handoffs in it.
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 20000,
    vacuum_index_cleanup = on
);

CREATE INDEX "{namespace}_records_by_queue" ON "{namespace}_records" (queue, due_at);

CREATE INDEX "{namespace}_records_by_expiry" ON "{namespace}_records" (expiry)
    WHERE expiry IS NOT NULL;

CREATE TABLE IF NOT EXISTS "{namespace}_parts" (
    id   text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (id, name)
);

CREATE INDEX "{namespace}_parts_by_label" ON "{namespace}_parts" (name, id)
    WHERE substr(name, 1, 6) = 'label:';

-- Whatever is large has been compressed already.
ALTER TABLE "{namespace}_parts" ALTER data SET STORAGE EXTERNAL;

-- Applies a batch of changes, and returns the numbers of those whose expectations did not hold.
-- A refusal raises no error, so it leaves a caller's transaction usable. No two changes in a
-- batch may name the same record or part.
CREATE FUNCTION "{namespace}_write"(
    put_format integer,
    put_change integer[], put_id text[], put_kind text[], put_queue text[], put_due_at bigint[],
    put_expiry bigint[], put_token bigint[], put_body bytea[], put_expect bigint[],
    part_change integer[], part_id text[], part_name text[], part_data bytea[],
    erase_change integer[], erase_id text[],
    lock_wait text
) RETURNS integer[]
LANGUAGE plpgsql
-- A plan is kept for the life of the connection, and may have been made for an empty table.
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
DECLARE
    refused integer[] := '{}';
    clashed integer[];
    inserted bigint[];
BEGIN
    IF lock_wait IS NOT NULL THEN
        PERFORM set_config('lock_timeout', lock_wait, true);
    END IF;

    -- Lock the rows to be replaced, in one order, so that two batches cannot deadlock.
    IF 0 <> ANY (put_expect) THEN
        SELECT coalesce(array_agg(put.change), '{}') INTO refused
        FROM (
            SELECT * FROM unnest(put_change, put_id, put_kind, put_expect)
                AS put (change, id, kind, expect)
            WHERE expect <> 0 ORDER BY id COLLATE "C", kind COLLATE "C"
        ) AS put
        LEFT JOIN LATERAL (
            SELECT true AS held FROM "{namespace}_records" AS record
            WHERE record.id = put.id AND record.kind = put.kind AND record.token = put.expect
            FOR UPDATE
        ) AS guard ON true
        WHERE guard.held IS NULL;
    END IF;

    -- A row that does not exist cannot be locked. So insert, and take back the other inserts of
    -- a change if one of them finds its place taken.
    IF 0 = ANY (put_expect) THEN
        WITH put AS (
            SELECT * FROM unnest(
                put_change, put_id, put_kind, put_queue, put_due_at, put_expiry, put_token,
                put_body, put_expect
            ) WITH ORDINALITY
                AS put (change, id, kind, queue, due_at, expiry, token, body, expect, number)
            WHERE expect = 0 AND change <> ALL (refused)
        ), added AS (
            INSERT INTO "{namespace}_records"
            SELECT id, kind, queue, due_at, expiry, token, body, put_format FROM put
            ORDER BY id COLLATE "C", kind COLLATE "C"
            ON CONFLICT DO NOTHING
            RETURNING id, kind
        )
        SELECT array_agg(change) FILTER (WHERE NOT is_new), array_agg(number) FILTER (WHERE is_new)
        INTO clashed, inserted
        FROM (SELECT *, (id, kind) IN (SELECT id, kind FROM added) AS is_new FROM put) AS tried;

        IF clashed IS NOT NULL THEN
            refused := refused || clashed;
            DELETE FROM "{namespace}_records" AS record
            USING unnest(put_change, put_id, put_kind) WITH ORDINALITY
                AS put (change, id, kind, number)
            WHERE put.change = ANY (clashed) AND put.number = ANY (inserted)
                AND record.id = put.id AND record.kind = put.kind;
        END IF;
    END IF;

    IF 0 <> ANY (put_expect) THEN
        UPDATE "{namespace}_records" AS record
        SET queue = put.queue, due_at = put.due_at, expiry = put.expiry,
            token = put.token, body = coalesce(nullif(put.body, ''), record.body)
        FROM unnest(
            put_change, put_id, put_kind, put_queue, put_due_at, put_expiry, put_token,
            put_body, put_expect
        ) AS put (change, id, kind, queue, due_at, expiry, token, body, expect)
        WHERE put.expect <> 0 AND put.change <> ALL (refused)
            AND record.id = put.id AND record.kind = put.kind;
    END IF;

    -- A part with no data is one to drop.
    IF array_position(part_data, NULL) IS NOT NULL THEN
        DELETE FROM "{namespace}_parts" AS stored
        USING unnest(part_change, part_id, part_name, part_data) AS part (change, id, name, data)
        WHERE part.data IS NULL AND part.change <> ALL (refused)
            AND stored.id = part.id AND stored.name = part.name;
    END IF;

    IF cardinality(part_id) > 0 THEN
        INSERT INTO "{namespace}_parts"
        SELECT id, name, data
        FROM unnest(part_change, part_id, part_name, part_data) AS part (change, id, name, data)
        WHERE data IS NOT NULL AND change <> ALL (refused)
        ON CONFLICT (id, name) DO UPDATE SET data = excluded.data;
    END IF;

    IF cardinality(erase_id) > 0 THEN
        WITH erased AS (
            SELECT id FROM unnest(erase_change, erase_id) AS erased (change, id)
            WHERE change <> ALL (refused)
        ), records AS (
            DELETE FROM "{namespace}_records" AS record USING erased WHERE record.id = erased.id
        )
        DELETE FROM "{namespace}_parts" AS stored USING erased WHERE stored.id = erased.id;
    END IF;

    RETURN refused;
END
$$;

-- The schema by name, because "$user" in a search path would mean another for each role.
DO $$ BEGIN
    EXECUTE 'ALTER FUNCTION "{namespace}_write" SET search_path = '
        || quote_ident(current_schema());
END $$;

INSERT INTO "{namespace}_schema" VALUES (2);
