-- The way into etl_state. A change is stamped after the one that it replaces, even if the clock has gone back since.
CREATE TABLE IF NOT EXISTS etl_state_changes
(
    job LowCardinality(String),
    name LowCardinality(String),
    key String,
    value String,
    updated_at DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = Null
COMMENT 'jetstream-ingest: changes on their way to etl_state';

CREATE MATERIALIZED VIEW IF NOT EXISTS etl_state_changes_mv TO etl_state AS
SELECT job, name, key, value, greatest(change.updated_at, addMicroseconds(replaces, 1)) AS updated_at
FROM etl_state_changes AS change
LEFT JOIN (
    SELECT job, name, key, max(updated_at) AS replaces
    FROM etl_state
    WHERE (job, name, key) IN (SELECT job, name, key FROM etl_state_changes)
    GROUP BY job, name, key) AS recent USING (job, name, key)
SETTINGS join_use_nulls = 0, join_algorithm = 'hash'
COMMENT 'jetstream-ingest';

DROP VIEW IF EXISTS etl_state_mv;

-- If a crash commits the run but not this view, the work is merely done again.
CREATE MATERIALIZED VIEW IF NOT EXISTS etl_state_mv TO etl_state_changes AS
SELECT job, name, entry.1 AS key, entry.2 AS value, now64(6, 'UTC') AS updated_at
FROM etl_runs
ARRAY JOIN CAST(state, 'Array(Tuple(String, String))') AS entry
WHERE status = 'ok'
COMMENT 'jetstream-ingest';

-- Retention now marks the live marts that it leaves behind. Before, it listed what it dropped, for them to look up.
INSERT INTO etl_state_changes (job, name, key, value)
SELECT job, name, 'missed', splitByChar(' ', value)[1]
FROM etl_state FINAL
WHERE job = 'live' AND key = 'seen' AND updated_at < (SELECT max(updated_at) FROM etl_state WHERE job = 'expire');
