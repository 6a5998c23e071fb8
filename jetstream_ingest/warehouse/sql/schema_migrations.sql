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
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1
COMMENT 'jetstream-ingest: applied migrations';
