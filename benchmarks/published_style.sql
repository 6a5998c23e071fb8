-- The baseline: three layers in the style of ClickHouse's published Bluesky pipeline. An untyped JSON column with
-- default compression in each, and a String hash of the re-serialised event less time_us.
-- Repaired so that it runs: the partition key is a DateTime, and the benchmark moves the windows itself.
CREATE TABLE bluesky_raw
(
    data JSON(SKIP `commit.record.reply.root.record`, SKIP `commit.record.value.value`),
    _file LowCardinality(String),
    kind LowCardinality(String) MATERIALIZED data.kind::String,
    scrape_ts DateTime64(6) MATERIALIZED fromUnixTimestamp64Micro(data.time_us::Int64),
    bluesky_ts DateTime64(6) MATERIALIZED parseDateTime64BestEffortOrZero(multiIf(
        kind = 'commit', data.commit.record.createdAt::String,
        kind = 'identity', data.identity.time::String,
        data.account.time::String), 6),
    dedup_hash String MATERIALIZED toString(cityHash64(
        arrayFilter(pair -> pair.1 != 'time_us', JSONExtractKeysAndValues(toJSONString(data), 'String'))))
)
ENGINE = ReplacingMergeTree
ORDER BY (kind, bluesky_ts, dedup_hash);

CREATE TABLE bluesky_dedup
(
    data JSON(SKIP `commit.record.reply.root.record`, SKIP `commit.record.value.value`),
    kind LowCardinality(String),
    scrape_ts DateTime64(6),
    bluesky_ts DateTime64(6),
    dedup_hash String
)
ENGINE = ReplacingMergeTree
PARTITION BY toStartOfInterval(toDateTime(bluesky_ts), INTERVAL 20 MINUTE)
ORDER BY dedup_hash;

CREATE TABLE bluesky_dlq AS bluesky_dedup ENGINE = MergeTree PARTITION BY tuple() ORDER BY (kind, scrape_ts);

CREATE TABLE bluesky
(
    data JSON(SKIP `commit.record.reply.root.record`, SKIP `commit.record.value.value`),
    kind LowCardinality(String),
    bluesky_ts DateTime64(6)
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(bluesky_ts)
ORDER BY (kind, bluesky_ts);

CREATE MATERIALIZED VIEW to_silver TO bluesky_dedup AS
SELECT data, kind, scrape_ts, bluesky_ts, dedup_hash FROM bluesky_raw
WHERE abs(dateDiff('second', scrape_ts, bluesky_ts)) < 1200;

CREATE MATERIALIZED VIEW to_dead_letters TO bluesky_dlq AS
SELECT data, kind, scrape_ts, bluesky_ts, dedup_hash FROM bluesky_raw
WHERE abs(dateDiff('second', scrape_ts, bluesky_ts)) >= 1200;
