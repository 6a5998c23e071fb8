-- The four tables of events share their short names, so that a mart's SQL runs on any of them, and these settings:
-- * min_bytes_for_wide_part: a wide part has files for every path, each to be synced, which only pays in a large one.
-- * merge_selector_base: merging more parts at a time rewrites each event less often. The default of 5 costs double.
-- * 'map': with the default layout, one event with 200,000 keys adds half a minute to every merge of its part.

-- Bronze. Its defaults are the only place that says what an event's identity and time are. None of them can throw.
CREATE TABLE IF NOT EXISTS bluesky_raw
(
    data JSON( max_dynamic_paths = 32, max_dynamic_types = 4, did String, time_us Int64, kind LowCardinality(String), commit.operation LowCardinality(String), commit.collection LowCardinality(String), commit.rkey String, commit.rev String, commit.cid String, SKIP `commit.record.reply.root.record`, SKIP `commit.record.value.value` ),
    -- JSONAsObject fills one column only, so the name of the file travels as a setting.
    _file LowCardinality(String) DEFAULT getSetting('log_comment'),
    kind LowCardinality(String) DEFAULT data.kind,
    scrape_ts DateTime64(6, 'UTC') DEFAULT fromUnixTimestamp64Micro(data.time_us, 'UTC'),

    -- Any kind but a commit has its fields in an object named after it. The lambda runs for those rows alone,
    -- whereas `if` would serialise every event, at half the cost of parsing it.
    detail String EPHEMERAL arrayMap(
        i -> JSONExtractRaw(toJSONString((data, i)), 1, toString(data.kind)), range(data.kind != 'commit'))[1],
    stated String EPHEMERAL multiIf(
        data.kind != 'commit', JSONExtractString(detail, 'time'),
        data.commit.operation = 'create', ifNull(data.commit.record.createdAt.:String, ''),
        ''),
    -- Best-effort parsing would read "10:00" too, hence the pattern. Far times are held to 1970 and 2100.
    stated_us Nullable(Int64) EPHEMERAL multiIf(
        NOT match(stated, '^\\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\\d|3[01])T(?:[01]\\d|2[0-3]):[0-5]\\d:(?:[0-5]\\d|60)(?:[.,]\\d+)?(?:Z|[+-](?:[01]\\d|2[0-3])(?::?[0-5]\\d)?)?$'), NULL,
        stated < '1970-01-02', 0,
        stated >= '2100', 4102444800000000,
        toUnixTimestamp64Micro(parseDateTime64BestEffortOrNull(
            if(length(stated) < 28, replaceOne(stated, ',', '.'), replaceRegexpOne(stated, '[.,](\\d{1,6})\\d*', '.\\1')),
            6, 'UTC'))),
    -- The first 11 characters of a TID are microseconds in base 32.
    rev_us Nullable(Int64) EPHEMERAL if(
        data.kind = 'commit' AND match(data.commit.rev, '^[2-7a-j][2-7a-z]{12}$'),
        least(4102444800000000, reinterpretAsInt64(reverse(tryBase32Decode(concat('AAAAA', translate(
            substring(data.commit.rev, 1, 11), '234567abcdefghijklmnopqrstuvwxyz', 'ABCDEFGHIJKLMNOPQRSTUVWXYZ234567')))))),
        NULL),
    event_us Nullable(Int64) EPHEMERAL coalesce(stated_us, rev_us),

    bluesky_ts DateTime64(6, 'UTC') DEFAULT fromUnixTimestamp64Micro(ifNull(event_us, 0), 'UTC'),
    dedup_hash UInt64 DEFAULT if(
        data.kind = 'commit',
        sipHash64(data.did, data.commit.collection, data.commit.rkey, data.commit.rev, data.commit.operation, data.commit.cid),
        sipHash64(data.did, data.kind, stated,
            JSONExtractRaw(detail, 'handle'), JSONExtractRaw(detail, 'active'), JSONExtractRaw(detail, 'status'))),
    -- Empty for an event that goes to silver. 1200000000 is 20 minutes, and 1667260800000000 is 2022-11-01.
    reason LowCardinality(String) DEFAULT multiIf(
        event_us IS NULL, 'no_time',
        abs(data.time_us - event_us) < 1200000000, '',
        event_us > data.time_us, 'future',
        event_us > 1667260800000000 AND (data.kind != 'commit' OR abs(event_us - rev_us) < 1200000000), 'late',
        'backdated'),
    loaded_at DateTime('UTC') DEFAULT now(),
    did String ALIAS data.did,
    operation LowCardinality(String) ALIAS data.commit.operation,
    collection LowCardinality(String) ALIAS data.commit.collection,
    rkey String ALIAS data.commit.rkey,
    rev String ALIAS data.commit.rev,
    cid String ALIAS data.commit.cid,
    day Date ALIAS toDate(bluesky_ts, 'UTC')
)
ENGINE = ${replicated}MergeTree
-- By the day of loading, so that retention does not eat a replay of old events.
PARTITION BY toDate(loaded_at)
ORDER BY tuple()
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1, min_bytes_for_wide_part = 268435456, merge_selector_base = 20, object_shared_data_serialization_version = 'map', object_shared_data_serialization_version_for_zero_level_parts = 'map'
COMMENT 'jetstream-ingest: bronze, every event as delivered, copies included';

-- The partition key is a DateTime, because one on DateTime64 gives hashed partition ids.
CREATE TABLE IF NOT EXISTS bluesky_dedup
(
    data JSON( max_dynamic_paths = 32, max_dynamic_types = 4, did String, time_us Int64, kind LowCardinality(String), commit.operation LowCardinality(String), commit.collection LowCardinality(String), commit.rkey String, commit.rev String, commit.cid String, SKIP `commit.record.reply.root.record`, SKIP `commit.record.value.value` ),
    kind LowCardinality(String),
    scrape_ts DateTime64(6, 'UTC'),
    bluesky_ts DateTime64(6, 'UTC'),
    dedup_hash UInt64,
    did String ALIAS data.did,
    operation LowCardinality(String) ALIAS data.commit.operation,
    collection LowCardinality(String) ALIAS data.commit.collection,
    rkey String ALIAS data.commit.rkey,
    rev String ALIAS data.commit.rev,
    cid String ALIAS data.commit.cid,
    day Date ALIAS toDate(bluesky_ts, 'UTC')
)
ENGINE = ${replicated}ReplacingMergeTree
PARTITION BY toStartOfInterval(toDateTime(bluesky_ts, 'UTC'), INTERVAL 20 MINUTE)
ORDER BY (bluesky_ts, dedup_hash)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1, min_bytes_for_wide_part = 268435456, merge_selector_base = 20, object_shared_data_serialization_version = 'map', object_shared_data_serialization_version_for_zero_level_parts = 'map', enable_block_number_column = 1
COMMENT 'jetstream-ingest: silver, in windows of 20 minutes';

-- A row with for_gold set, by lateness or by a redrive, is flushed as silver is, and outranks its copies.
CREATE TABLE IF NOT EXISTS bluesky_dlq
(
    data JSON( max_dynamic_paths = 32, max_dynamic_types = 4, did String, time_us Int64, kind LowCardinality(String), commit.operation LowCardinality(String), commit.collection LowCardinality(String), commit.rkey String, commit.rev String, commit.cid String, SKIP `commit.record.reply.root.record`, SKIP `commit.record.value.value` ) CODEC(ZSTD(1)),
    kind LowCardinality(String),
    scrape_ts DateTime64(6, 'UTC'),
    bluesky_ts DateTime64(6, 'UTC'),
    dedup_hash UInt64,
    reason LowCardinality(String),
    raw String CODEC(ZSTD(1)),
    error String,
    for_gold UInt8 DEFAULT reason = 'late',
    loaded_at DateTime('UTC') DEFAULT now(),
    did String ALIAS data.did,
    operation LowCardinality(String) ALIAS data.commit.operation,
    collection LowCardinality(String) ALIAS data.commit.collection,
    rkey String ALIAS data.commit.rkey,
    rev String ALIAS data.commit.rev,
    cid String ALIAS data.commit.cid,
    day Date ALIAS toDate(bluesky_ts, 'UTC')
)
ENGINE = ${replicated}ReplacingMergeTree(for_gold)
PARTITION BY (for_gold, toDate(loaded_at))
ORDER BY (reason, bluesky_ts, dedup_hash)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1, min_bytes_for_wide_part = 268435456, merge_selector_base = 20, object_shared_data_serialization_version = 'map', object_shared_data_serialization_version_for_zero_level_parts = 'map', enable_block_number_column = 1
COMMENT 'jetstream-ingest: dead letters; read with FINAL';

-- The projection is committed with each part, so it always tells the marts which days have changed.
-- A block number and offset name one row for good, which lets a repair delete all copies but one.
CREATE TABLE IF NOT EXISTS bluesky
(
    data JSON( max_dynamic_paths = 32, max_dynamic_types = 4, did String, time_us Int64, kind LowCardinality(String), commit.operation LowCardinality(String), commit.collection LowCardinality(String), commit.rkey String, commit.rev String, commit.cid String, SKIP `commit.record.reply.root.record`, SKIP `commit.record.value.value` ) CODEC(ZSTD(1)),
    kind LowCardinality(String) CODEC(ZSTD(1)),
    bluesky_ts DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    dedup_hash UInt64 CODEC(NONE),
    scrape_ts DateTime64(6, 'UTC') ALIAS fromUnixTimestamp64Micro(data.time_us, 'UTC'),
    did String ALIAS data.did,
    operation LowCardinality(String) ALIAS data.commit.operation,
    collection LowCardinality(String) ALIAS data.commit.collection,
    rkey String ALIAS data.commit.rkey,
    rev String ALIAS data.commit.rev,
    cid String ALIAS data.commit.cid,
    day Date ALIAS toDate(bluesky_ts, 'UTC'),
    PROJECTION days (SELECT toDate(bluesky_ts), count(), sum(dedup_hash) GROUP BY toDate(bluesky_ts))
)
ENGINE = ${replicated}MergeTree
PARTITION BY toYYYYMM(bluesky_ts)
ORDER BY (bluesky_ts, dedup_hash)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1, min_bytes_for_wide_part = 268435456, merge_selector_base = 20, object_shared_data_serialization_version = 'map', object_shared_data_serialization_version_for_zero_level_parts = 'map', enable_block_number_column = 1, enable_block_offset_column = 1,
    lightweight_mutation_projection_mode = 'rebuild'
COMMENT 'jetstream-ingest: gold, each event once';

CREATE MATERIALIZED VIEW IF NOT EXISTS bluesky_dedup_mv TO bluesky_dedup AS
SELECT data, kind, scrape_ts, bluesky_ts, dedup_hash FROM bluesky_raw WHERE reason = ''
COMMENT 'jetstream-ingest';

CREATE MATERIALIZED VIEW IF NOT EXISTS bluesky_dlq_mv TO bluesky_dlq AS
SELECT data, kind, scrape_ts, bluesky_ts, dedup_hash, reason FROM bluesky_raw WHERE reason != ''
COMMENT 'jetstream-ingest';

-- The way in for frames that bronze cannot hold. They are identified by their bytes.
CREATE TABLE IF NOT EXISTS bluesky_unparsed
(
    raw String,
    reason LowCardinality(String),
    error String,
    scrape_ts DateTime64(6, 'UTC'),
    _file LowCardinality(String) DEFAULT getSetting('log_comment'),
    dedup_hash UInt64 DEFAULT sipHash64(raw),
    did_sha256 String DEFAULT lower(hex(SHA256(extract(raw, '"did"\\s*:\\s*"([^"]*)"'))))
)
ENGINE = Null
COMMENT 'jetstream-ingest: frames on their way to the dead letters';

-- A path cannot be cut out of text that does not parse, so text that may hold a skipped one is left in the archive.
CREATE MATERIALIZED VIEW IF NOT EXISTS bluesky_unparsed_mv TO bluesky_dlq AS
-- No scalar subquery here: with one, the embedded engine's streaming insert drops the view's rows without an error.
WITH arrayExists(
    word -> word IN (SELECT splitByChar('.', path)[-1] FROM skipped_paths), splitByChar('"', frame.raw)) AS withheld
SELECT scrape_ts, dedup_hash, reason,
    if(withheld, '', frame.raw) AS raw,
    if(withheld, 'The text may hold a skipped path, so only the archive has it.', frame.error) AS error
FROM bluesky_unparsed AS frame
WHERE did_sha256 NOT IN (SELECT did_sha256 FROM forgotten_accounts)
COMMENT 'jetstream-ingest';

-- What a flush has seen is passed over, unless that flush may have ended while this query was starting. Old parts are
-- known by name. Recent ones keep merging, so their rows are known by block number.
CREATE VIEW IF NOT EXISTS bluesky_live AS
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
        SELECT data, kind, bluesky_ts, dedup_hash, scrape_ts, did, operation, collection, rkey, rev, cid, day
        FROM bluesky_dedup
        WHERE _part NOT IN (SELECT part FROM flushed_parts WHERE name = 'bluesky_dedup')
            AND (_partition_id, _block_number) NOT IN flushed_blocks
        UNION ALL
        SELECT data, kind, bluesky_ts, dedup_hash, scrape_ts, did, operation, collection, rkey, rev, cid, day
        FROM bluesky_dlq
        WHERE for_gold AND _part NOT IN (SELECT part FROM flushed_parts WHERE name = 'bluesky_dlq')
            AND (_partition_id, _block_number) NOT IN flushed_blocks)
SELECT data, kind, bluesky_ts, dedup_hash, scrape_ts, did, operation, collection, rkey, rev, cid, day FROM bluesky
UNION ALL
SELECT * FROM waiting
-- `identity` keeps this large set from being tried against every index.
WHERE identity((bluesky_ts, dedup_hash)) NOT IN (
    SELECT bluesky_ts, dedup_hash FROM bluesky WHERE bluesky_ts IN (SELECT bluesky_ts FROM waiting))
LIMIT 1 BY bluesky_ts, dedup_hash
SETTINGS enable_shared_storage_snapshot_in_query = 1
COMMENT 'jetstream-ingest: gold and what waits for it, each event once';
