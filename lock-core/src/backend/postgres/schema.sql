-- The PostgreSQL schema of lock-core, version 1. Running it again changes nothing.
-- Times are on the server's clock, in ms or microseconds (_us) since the Unix epoch.

-- IF NOT EXISTS would need the CREATE privilege on the database even if the schema exists.
DO $$ BEGIN
    IF to_regnamespace('distributed_lock') IS NULL THEN
        CREATE SCHEMA distributed_lock;
    END IF;
END $$;

-- One row for each key that is in use, was just used, or has a run record.
CREATE TABLE IF NOT EXISTS distributed_lock.locks (
    id bytea PRIMARY KEY, -- sha256(name), because a name can be too long for an index
    name bytea NOT NULL, -- the client's prefix and the key, in UTF-8
    prefix_length integer NOT NULL,
    version bigint NOT NULL, -- rises with each write, and no fencing token of the key is above it
    record bytea, -- the holders and waiters, in JSON; NULL if there are none
    first_token bigint, -- if set, the record's times and tokens are relative to this row
    sole_holder text, -- set if the record has one holder and no waiter
    expires_ms bigint NOT NULL, -- when the last entry expires, or was removed
    reserved_until_ms bigint NOT NULL DEFAULT 0, -- until then, writes with a higher rank yield
    reserved_rank bigint NOT NULL DEFAULT 0,
    run bytea, -- a job's last run, in JSON
    run_expires_ms bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 50);

-- Exactly one row.
CREATE TABLE IF NOT EXISTS distributed_lock.state (
    id boolean PRIMARY KEY DEFAULT true CHECK (id),
    schema_version integer NOT NULL,
    fence_floor bigint NOT NULL DEFAULT 0, -- the highest version of any deleted row
    cleaned_ms bigint NOT NULL DEFAULT 0,
    unvacuumed_count integer NOT NULL DEFAULT 0, -- rows deleted since a client was told to vacuum
    standby_count integer NOT NULL DEFAULT 0, -- how many standbys must have each grant
    timeline text -- on which standby_count was recorded
);

INSERT INTO distributed_lock.state (schema_version) VALUES (1) ON CONFLICT DO NOTHING;

CREATE OR REPLACE FUNCTION distributed_lock.to_microseconds(timestamptz) RETURNS bigint
LANGUAGE sql STABLE AS $$ SELECT (date_part('epoch', $1) * 1000000)::bigint $$;

-- Executes one request for each key. The requests must be sorted by name, which prevents deadlocks.
-- A request is {action, name, sole_holder, record, expires_ms, version, new_version, run,
-- run_expires_ms, notifications, rank, should_reserve}, with binary values in base64. The actions are:
--   acquire       stores the record if the lock is free and unreserved; its expires_ms is relative
--   release       removes the record if it has this sole holder
--   write         replaces the row if it has this version, and is not reserved for a lower rank
--   update_queue  the same, but need not be durable
--   unreserve     ends the reservation for this rank
--   read          waits for an uncommitted write, and creates the row if it is absent
--   inspect       changes nothing
-- A write that fails can reserve the row for its next attempt, so that nearer clients cannot starve it.
-- results has a JSON value for each request: [true, version, first_token] if it has been applied, null
-- if it was skipped, and otherwise [false, version, first_token, expires_ms, record, run]. It is NULL
-- after deadline_us.
CREATE OR REPLACE FUNCTION distributed_lock.execute_requests(
    client_schema_version integer, deadline_us bigint, client_prefix_length integer,
    should_skip_locked boolean, requests text[],
    OUT now_us bigint, OUT server_id bigint, OUT has_standbys boolean, OUT results text
) LANGUAGE plpgsql
-- A plan that was cached while the table was small must still use the index.
SET enable_seqscan = off SET jit = off
-- The client then repeats the requests with should_skip_locked, so that one row delays no other.
SET lock_timeout = '250ms'
AS $$
DECLARE
    request text[];
    action text;
    row_name bytea;
    row_id bytea;
    stored record;
    now_ms bigint;
    stored_schema_version integer;
    initial_version bigint;
    is_applied boolean;
    has_inserted boolean := false;
    is_durable boolean := false;
    notification text;
    commit_mode text;
    result_list text[] := '{}';
BEGIN
    now_us := distributed_lock.to_microseconds(clock_timestamp());
    now_ms := now_us / 1000;
    server_id := distributed_lock.to_microseconds(pg_postmaster_start_time());
    SELECT s.schema_version, greatest(s.fence_floor + 1, now_us), s.standby_count > 0 OR EXISTS (
        SELECT FROM pg_stat_get_wal_senders() w WHERE NOT EXISTS (
            SELECT FROM pg_get_replication_slots() r
            WHERE r.active_pid = w.pid AND r.slot_type = 'logical'))
    INTO stored_schema_version, initial_version, has_standbys
    FROM distributed_lock.state s WHERE s.id;
    IF stored_schema_version IS DISTINCT FROM client_schema_version THEN
        RAISE 'the schema has version %, and the client needs %',
            stored_schema_version, client_schema_version USING ERRCODE = 'LK001';
    END IF;
    IF now_us > deadline_us THEN
        RETURN;
    END IF;

    FOREACH request SLICE 1 IN ARRAY requests LOOP
        action := request[1];
        row_name := decode(request[2], 'base64');
        row_id := sha256(row_name);
        is_applied := false;
        IF should_skip_locked AND action <> 'inspect' THEN
            PERFORM FROM distributed_lock.locks l WHERE l.id = row_id FOR UPDATE SKIP LOCKED;
            IF NOT FOUND AND EXISTS (SELECT FROM distributed_lock.locks l WHERE l.id = row_id) THEN
                result_list := result_list || 'null'::text;
                CONTINUE;
            END IF;
        END IF;
        -- A reservation that ends far ahead was made before the clock went back, and is void.
        IF action = 'acquire' THEN
            -- The block of up to 1,024 tokens ends at the clock.
            UPDATE distributed_lock.locks l SET
                prefix_length = client_prefix_length, version = greatest(l.version + 1, now_us),
                first_token = greatest(l.version + 1, now_us - 1023), sole_holder = request[3],
                record = decode(request[4], 'base64'), expires_ms = now_ms + request[5]::bigint
            WHERE l.id = row_id AND (l.record IS NULL OR l.expires_ms <= now_ms)
                AND l.reserved_until_ms NOT BETWEEN now_ms AND now_ms + 1000
            RETURNING l.version, l.first_token INTO stored;
            is_applied := FOUND;
            IF NOT is_applied THEN
                INSERT INTO distributed_lock.locks AS l
                    (id, name, prefix_length, version, first_token, sole_holder, record, expires_ms)
                VALUES (row_id, row_name, client_prefix_length, initial_version, initial_version,
                    request[3], decode(request[4], 'base64'), now_ms + request[5]::bigint)
                ON CONFLICT DO NOTHING RETURNING l.version, l.first_token INTO stored;
                is_applied := FOUND;
                has_inserted := has_inserted OR is_applied;
            END IF;
        ELSIF action = 'release' THEN
            UPDATE distributed_lock.locks l SET version = l.version + 1, first_token = NULL,
                sole_holder = NULL, record = NULL, expires_ms = now_ms
            WHERE l.id = row_id AND l.sole_holder = request[3] AND l.expires_ms > now_ms
            RETURNING l.version, l.first_token INTO stored;
            is_applied := FOUND;
        ELSIF action IN ('write', 'update_queue') THEN
            UPDATE distributed_lock.locks l SET
                prefix_length = client_prefix_length, version = request[7]::bigint,
                first_token = NULL, sole_holder = request[3], record = decode(request[4], 'base64'),
                expires_ms = request[5]::bigint, reserved_until_ms =
                    CASE WHEN l.reserved_rank = request[11]::bigint THEN 0 ELSE l.reserved_until_ms END,
                run = decode(request[8], 'base64'), run_expires_ms = request[9]::bigint
            WHERE l.id = row_id AND l.version = request[6]::bigint
                AND (request[11]::bigint <= l.reserved_rank
                    OR l.reserved_until_ms NOT BETWEEN now_ms AND now_ms + 1000)
            RETURNING l.version, l.first_token INTO stored;
            is_applied := FOUND;
            IF is_applied THEN
                FOREACH notification IN ARRAY string_to_array(request[10], ' ') LOOP
                    PERFORM pg_notify(split_part(notification, ':', 1), split_part(notification, ':', 2));
                END LOOP;
            ELSIF request[12]::boolean THEN
                UPDATE distributed_lock.locks l SET reserved_rank = request[11]::bigint,
                    reserved_until_ms = distributed_lock.to_microseconds(clock_timestamp()) / 1000 + 250
                WHERE l.id = row_id AND (request[11]::bigint <= l.reserved_rank
                    OR l.reserved_until_ms NOT BETWEEN now_ms AND now_ms + 1000);
            END IF;
        ELSIF action = 'unreserve' THEN
            UPDATE distributed_lock.locks l SET reserved_until_ms = 0
            WHERE l.id = row_id AND l.reserved_rank = request[11]::bigint;
            result_list := result_list || '[true, 0, null]'::text;
            CONTINUE;
        END IF;

        IF is_applied THEN
            is_durable := is_durable OR action <> 'update_queue';
            result_list := result_list || json_build_array(true, stored.version, stored.first_token)::text;
            CONTINUE;
        END IF;
        IF action NOT IN ('acquire', 'inspect') THEN
            -- This waits for an acquire that has met its deadline and has not committed yet.
            INSERT INTO distributed_lock.locks (id, name, prefix_length, version, expires_ms)
            VALUES (row_id, row_name, client_prefix_length, initial_version, now_ms)
            ON CONFLICT DO NOTHING;
            has_inserted := has_inserted OR FOUND;
        END IF;
        result_list := result_list || coalesce((
            SELECT json_build_array(false, l.version, l.first_token, l.expires_ms,
                translate(encode(l.record, 'base64'), E'\n', ''),
                translate(encode(l.run, 'base64'), E'\n', ''))::text
            FROM distributed_lock.locks l WHERE l.id = row_id), '[false, 0, null, 0, null, null]');
    END LOOP;

    -- A row with a higher version may have been created and deleted since the clock was read.
    IF has_inserted THEN
        IF (SELECT s.fence_floor FROM distributed_lock.state s WHERE s.id) >= initial_version THEN
            RAISE 'fence_floor rose during the request' USING ERRCODE = 'LK002';
        END IF;
    END IF;
    -- Every changed row is locked by now, so any later request waits for the commit.
    now_us := distributed_lock.to_microseconds(clock_timestamp());
    IF now_us > deadline_us THEN
        RAISE 'the request missed its deadline' USING ERRCODE = 'LK003';
    END IF;
    -- An assignment is cheaper than PERFORM.
    IF NOT is_durable THEN
        commit_mode := set_config('synchronous_commit', 'off', true);
    ELSIF current_setting('synchronous_commit') = 'off' THEN
        commit_mode := set_config('synchronous_commit', 'on', true);
    END IF;
    results := '[' || array_to_string(result_list, ',') || ']';
END $$;

-- Deletes rows that have been idle for a second, unless any client did so within the last second.
-- Autovacuum starts at most once a minute by default, and until then no deleted row's space is reused.
-- So a client that owns the table is told to vacuum it after every max_count deletions.
CREATE OR REPLACE FUNCTION distributed_lock.delete_idle_rows(OUT has_more boolean, OUT should_vacuum boolean)
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    max_count CONSTANT integer := 10000;
    now_ms CONSTANT bigint := distributed_lock.to_microseconds(clock_timestamp()) / 1000;
    deleted_count integer;
    max_version bigint;
BEGIN
    PERFORM FROM distributed_lock.state s
    WHERE s.id AND abs(now_ms - s.cleaned_ms) >= 1000 FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        SELECT false, false INTO has_more, should_vacuum;
        RETURN;
    END IF;
    PERFORM set_config('synchronous_commit', 'off', true);
    WITH deleted AS (
        DELETE FROM distributed_lock.locks WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM distributed_lock.locks
            WHERE greatest(expires_ms, run_expires_ms) < now_ms - 1000
            LIMIT max_count FOR UPDATE SKIP LOCKED))
        RETURNING version)
    SELECT count(*), max(version) INTO deleted_count, max_version FROM deleted;
    has_more := deleted_count = max_count;
    -- The counter is below deleted_count only if it has just wrapped.
    UPDATE distributed_lock.state s SET fence_floor = greatest(s.fence_floor, max_version),
        cleaned_ms = CASE WHEN has_more THEN 0 ELSE now_ms END,
        unvacuumed_count = (s.unvacuumed_count + deleted_count) % max_count
    WHERE s.id RETURNING s.unvacuumed_count < deleted_count INTO should_vacuum;
    should_vacuum := should_vacuum AND pg_has_role(
        (SELECT c.relowner FROM pg_class c WHERE c.oid = 'distributed_lock.locks'::regclass), 'USAGE');
END $$;

-- Counts the standbys that have flushed the WAL up to target_lsn, which defaults to all that is
-- committed, and records how many standbys exist.
CREATE OR REPLACE FUNCTION distributed_lock.count_standbys(
    INOUT target_lsn pg_lsn, OUT server_id bigint, OUT expected_count integer,
    OUT connected_count integer, OUT acknowledged_count integer, OUT lagging_count integer,
    OUT hidden_count integer
) LANGUAGE plpgsql AS $$
DECLARE
    current_timeline CONSTANT text := left(pg_walfile_name(pg_current_wal_lsn()), 8);
    name_count integer;
    stored distributed_lock.state;
BEGIN
    target_lsn := coalesce(target_lsn, pg_current_wal_flush_lsn());
    server_id := distributed_lock.to_microseconds(pg_postmaster_start_time());
    -- A backup tool replays nothing, and logical replication is connected to a database.
    SELECT count(*) FILTER (WHERE r.replay_lsn IS NOT NULL),
        count(*) FILTER (WHERE r.replay_lsn IS NOT NULL AND r.flush_lsn >= target_lsn),
        count(*) FILTER (WHERE r.replay_lsn IS NOT NULL AND r.state = 'streaming' AND r.flush_lsn < target_lsn),
        count(DISTINCT r.application_name) FILTER (WHERE r.replay_lsn IS NOT NULL AND r.state = 'streaming'),
        count(*) FILTER (WHERE r.state IS NULL AND r.application_name NOT IN
            ('pg_basebackup', 'pg_receivewal', 'barman_receive_wal', 'barman_streaming_backup'))
    INTO connected_count, acknowledged_count, lagging_count, name_count, hidden_count
    FROM pg_stat_replication r JOIN pg_stat_get_activity(NULL) a USING (pid) WHERE a.datid IS NULL;

    SELECT * INTO STRICT stored FROM distributed_lock.state s WHERE s.id;
    -- On a new timeline, one standby has become this primary. A standby that reconnects can have
    -- two connections, but they have one name, and only one of them acknowledges.
    expected_count := greatest(acknowledged_count, name_count,
        stored.standby_count - (stored.timeline IS DISTINCT FROM current_timeline)::integer);
    IF (expected_count, current_timeline) IS DISTINCT FROM (stored.standby_count, stored.timeline) THEN
        PERFORM set_config('synchronous_commit', 'local', true);
        UPDATE distributed_lock.state s SET timeline = current_timeline, standby_count =
            greatest(expected_count, CASE WHEN s.timeline = current_timeline THEN s.standby_count END)
        WHERE s.id;
    END IF;
END $$;
