-- The migrations that have run, each with the columns it left, against which drift is measured.
CREATE TABLE IF NOT EXISTS schema_migrations
(
    version UInt32,
    name String,
    applied_at DateTime('UTC') DEFAULT now(),
    columns Map(String, String)
)
ENGINE = ${replicated}ReplacingMergeTree
ORDER BY version
SETTINGS $durable
COMMENT '$ours: applied migrations';
