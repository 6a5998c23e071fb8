CREATE TABLE IF NOT EXISTS etl_runs
(
    job LowCardinality(String),
    name LowCardinality(String),
    range_from Nullable(DateTime64(6, 'UTC')),
    range_to Nullable(DateTime64(6, 'UTC')),
    rows UInt64,
    started_at DateTime64(6, 'UTC'),
    duration_seconds Float64,
    status LowCardinality(String),
    error String,
    state Map(String, String) CODEC(ZSTD(1))
)
ENGINE = ${replicated}MergeTree
PARTITION BY toYYYYMM(started_at)
ORDER BY started_at
-- Live marts run every few seconds.
TTL toDateTime(started_at, 'UTC') + INTERVAL 7 DAY DELETE WHERE job = 'live'
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1
COMMENT 'jetstream-ingest: the ledger of flushes and builds';

-- What each job has seen last, so that finding work does not read the whole ledger. Positions are kept here too.
CREATE TABLE IF NOT EXISTS etl_state
(
    job LowCardinality(String),
    name LowCardinality(String),
    key String,
    value String,
    updated_at DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = ${replicated}ReplacingMergeTree(updated_at)
ORDER BY (job, name, key)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1
COMMENT 'jetstream-ingest: the latest state of each job';

-- If a crash commits the run but not this view, the work is merely done again.
CREATE MATERIALIZED VIEW IF NOT EXISTS etl_state_mv TO etl_state AS
SELECT job, name, entry.1 AS key, entry.2 AS value, now64(6, 'UTC') AS updated_at
FROM etl_runs
ARRAY JOIN CAST(state, 'Array(Tuple(String, String))') AS entry
WHERE status = 'ok'
COMMENT 'jetstream-ingest';

CREATE TABLE IF NOT EXISTS feed_gaps
(
    from_ts DateTime64(6, 'UTC'),
    to_ts DateTime64(6, 'UTC'),
    reason LowCardinality(String)
)
ENGINE = ${replicated}ReplacingMergeTree
ORDER BY (from_ts, to_ts, reason)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1
COMMENT 'jetstream-ingest: stretches of the feed with events missing';

CREATE TABLE IF NOT EXISTS forgotten_accounts
(
    did_sha256 String,
    forgotten_at DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = ${replicated}ReplacingMergeTree
ORDER BY did_sha256
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1
COMMENT 'jetstream-ingest: accounts whose events must not be stored';

CREATE TABLE IF NOT EXISTS skipped_paths
(
    path String
)
ENGINE = ${replicated}ReplacingMergeTree
ORDER BY path
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1
COMMENT 'jetstream-ingest: JSON paths that must not be stored';
