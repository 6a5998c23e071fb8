-- For a new warehouse only: gold as in 0002, which then finds it in place, but with few partitions whatever days authors
-- choose. An existing gold keeps a partition for every month, since a new key would mean writing all of it again.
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
PARTITION BY toYYYYMM(clamp(toDate(bluesky_ts), toDate('2022-10-01'), toDate('2035-01-01')))
ORDER BY (bluesky_ts, dedup_hash)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1, min_bytes_for_wide_part = 268435456, merge_selector_base = 20, object_shared_data_serialization_version = 'map', object_shared_data_serialization_version_for_zero_level_parts = 'map', enable_block_number_column = 1, enable_block_offset_column = 1,
    lightweight_mutation_projection_mode = 'rebuild'
COMMENT 'jetstream-ingest: gold, each event once';
