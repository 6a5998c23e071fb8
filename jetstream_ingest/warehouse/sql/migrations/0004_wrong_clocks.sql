-- An update or a delete whose `rev` is no clock is dated by its delivery. Hosts stamp that differently, so such an event
-- is known by `own_ts`, the time in its `rev`, and this table says under which time gold has it.
CREATE TABLE IF NOT EXISTS bluesky_redated
(
    own_ts DateTime64(6, 'UTC'),
    dedup_hash UInt64,
    bluesky_ts DateTime64(6, 'UTC')
)
ENGINE = ${replicated}MergeTree
ORDER BY (own_ts, dedup_hash)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1
COMMENT 'jetstream-ingest: the events that gold dates by their delivery';

-- Current state needs these when it is rebuilt, so retention moves them here.
CREATE TABLE IF NOT EXISTS bluesky_held AS bluesky_dlq
ENGINE = ${replicated}ReplacingMergeTree
PARTITION BY toYYYYMM(loaded_at)
ORDER BY (bluesky_ts, dedup_hash, scrape_ts)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    min_bytes_for_wide_part = 268435456, object_shared_data_serialization_version = 'map',
    object_shared_data_serialization_version_for_zero_level_parts = 'map', enable_block_number_column = 1
COMMENT 'jetstream-ingest: dead letters that current state needs for good';

-- An account's events that state no time are copies to the dead letters, which would keep any one of them.
CREATE MATERIALIZED VIEW IF NOT EXISTS bluesky_held_mv TO bluesky_held AS
SELECT data, kind, scrape_ts, bluesky_ts, dedup_hash, reason FROM bluesky_raw
WHERE kind != 'commit' AND reason IN ('backdated', 'future', 'no_time')
COMMENT 'jetstream-ingest';

ALTER TABLE bluesky_dedup ADD COLUMN IF NOT EXISTS own_ts DateTime64(6, 'UTC') ALIAS if(
    kind = 'commit' AND data.commit.operation IN ('update', 'delete'),
    fromUnixTimestamp64Micro(least(4102444800000000, reinterpretAsInt64(reverse(tryBase32Decode(concat('AAAAA', translate(
        substring(data.commit.rev, 1, 11), '234567abcdefghijklmnopqrstuvwxyz', 'ABCDEFGHIJKLMNOPQRSTUVWXYZ234567')))))), 'UTC'),
    bluesky_ts);

ALTER TABLE bluesky_dlq ADD COLUMN IF NOT EXISTS own_ts DateTime64(6, 'UTC') ALIAS if(
    for_gold AND kind = 'commit' AND data.commit.operation IN ('update', 'delete'),
    fromUnixTimestamp64Micro(least(4102444800000000, reinterpretAsInt64(reverse(tryBase32Decode(concat('AAAAA', translate(
        substring(data.commit.rev, 1, 11), '234567abcdefghijklmnopqrstuvwxyz', 'ABCDEFGHIJKLMNOPQRSTUVWXYZ234567')))))), 'UTC'),
    bluesky_ts);

-- 1200000000 is 20 minutes, 604800000000 seven days, and 1667260800000000 is 2022-11-01.
ALTER TABLE bluesky_raw ADD COLUMN IF NOT EXISTS no_clock UInt8 EPHEMERAL ifNull(
    rev_us < 1667260800000000 OR rev_us - data.time_us >= 1200000000, 0) AFTER event_us;

ALTER TABLE bluesky_raw
    MODIFY COLUMN bluesky_ts DateTime64(6, 'UTC') DEFAULT fromUnixTimestamp64Micro(
        if(no_clock AND data.commit.operation IN ('update', 'delete'), data.time_us, ifNull(event_us, 0)), 'UTC'),
    MODIFY COLUMN reason LowCardinality(String) DEFAULT multiIf(
        event_us IS NULL, 'no_time',
        abs(data.time_us - event_us) < 1200000000 OR (no_clock AND data.commit.operation IN ('update', 'delete')), '',
        event_us > data.time_us, 'future',
        event_us >= 1667260800000000 AND (data.kind != 'commit' OR abs(event_us - rev_us) < 1200000000
            OR (no_clock AND data.time_us - event_us < 604800000000)), 'late',
        'backdated');

-- What a flush has seen is passed over, unless that flush may have ended while this query was starting. Old parts are
-- known by name. Recent ones keep merging, so their rows are known by block number.
CREATE OR REPLACE VIEW bluesky_live AS
WITH
    flushed_parts AS (
        SELECT name, splitByChar(':', arrayJoin(splitByChar(' ', value)))[1] AS part
        FROM etl_state
        WHERE job = 'flush' AND updated_at < now() - INTERVAL 30 SECOND),
    flushed_blocks AS (
        SELECT partition, arrayJoin(range(toUInt64(part[2]), toUInt64(part[3]) + 1))
        FROM (
            SELECT partition, splitByChar('_', arrayJoin(splitByChar(' ', argMax(parts, started_at)))) AS part
            FROM etl_runs
            ARRAY JOIN mapKeys(state) AS partition, mapValues(state) AS parts
            WHERE job = 'flush' AND status = 'ok' AND started_at > now() - INTERVAL 1 HOUR
                AND started_at + duration_seconds < now() - INTERVAL 30 SECOND
            GROUP BY partition)),
    waiting AS (
        SELECT data, kind, bluesky_ts, dedup_hash, scrape_ts, did, operation, collection, rkey, rev, cid, day, own_ts
        FROM bluesky_dedup
        WHERE _part NOT IN (SELECT part FROM flushed_parts WHERE name = 'bluesky_dedup')
            AND (_partition_id, _block_number) NOT IN flushed_blocks
        UNION ALL
        SELECT data, kind, bluesky_ts, dedup_hash, scrape_ts, did, operation, collection, rkey, rev, cid, day, own_ts
        FROM bluesky_dlq
        WHERE for_gold AND _part NOT IN (SELECT part FROM flushed_parts WHERE name = 'bluesky_dlq')
            AND (_partition_id, _block_number) NOT IN flushed_blocks)
SELECT data, kind, bluesky_ts, dedup_hash, scrape_ts, did, operation, collection, rkey, rev, cid, day FROM bluesky
UNION ALL
SELECT * EXCEPT own_ts FROM waiting
-- `identity` keeps this large set from being tried against every index.
WHERE identity((own_ts, dedup_hash)) NOT IN (
    SELECT bluesky_ts, dedup_hash FROM bluesky WHERE bluesky_ts IN (SELECT own_ts FROM waiting)
    UNION ALL
    SELECT own_ts, dedup_hash FROM bluesky_redated WHERE own_ts IN (SELECT own_ts FROM waiting))
LIMIT 1 BY own_ts, dedup_hash
SETTINGS enable_shared_storage_snapshot_in_query = 1
COMMENT 'jetstream-ingest: gold and what waits for it, each event once';

-- What the earlier rules held back, and these let through, is late now. Through silver it would take a partition for
-- every 20 minutes. The insert and the delete choose alike.
INSERT INTO bluesky_dlq (data, kind, scrape_ts, bluesky_ts, dedup_hash, reason)
SELECT data, kind, scrape_ts, if(data.commit.operation = 'create', bluesky_ts, scrape_ts), dedup_hash, 'late'
FROM bluesky_dlq
WHERE NOT for_gold AND kind = 'commit' AND reason IN ('backdated', 'future') AND (data.commit.operation IN ('update', 'delete')
    OR (reason = 'backdated' AND bluesky_ts > scrape_ts - INTERVAL 7 DAY AND bluesky_ts >= toDateTime(1667260800)
        AND match(data.commit.rev, '^[2-7a-j][2-7a-z]{12}$')
        AND reinterpretAsInt64(reverse(tryBase32Decode(concat('AAAAA', translate(substring(data.commit.rev, 1, 11),
            '234567abcdefghijklmnopqrstuvwxyz', 'ABCDEFGHIJKLMNOPQRSTUVWXYZ234567')))))
            NOT BETWEEN 1667260800000000 AND data.time_us + 1199999999));

ALTER TABLE bluesky_dlq DELETE
WHERE NOT for_gold AND kind = 'commit' AND reason IN ('backdated', 'future') AND (data.commit.operation IN ('update', 'delete')
    OR (reason = 'backdated' AND bluesky_ts > scrape_ts - INTERVAL 7 DAY AND bluesky_ts >= toDateTime(1667260800)
        AND match(data.commit.rev, '^[2-7a-j][2-7a-z]{12}$')
        AND reinterpretAsInt64(reverse(tryBase32Decode(concat('AAAAA', translate(substring(data.commit.rev, 1, 11),
            '234567abcdefghijklmnopqrstuvwxyz', 'ABCDEFGHIJKLMNOPQRSTUVWXYZ234567')))))
            NOT BETWEEN 1667260800000000 AND data.time_us + 1199999999));
