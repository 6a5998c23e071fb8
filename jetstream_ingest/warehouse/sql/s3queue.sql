-- The queue streams as soon as it has a view, so it gets just one, last, when all that lies behind is in place.
CREATE TABLE IF NOT EXISTS bluesky_queue_rows (raw String, file String)
ENGINE = Null
COMMENT 'jetstream-ingest';

-- A view that throws loses whole files without a trace, so both of these go by a cast that cannot.
CREATE MATERIALIZED VIEW IF NOT EXISTS bluesky_queue_events_mv TO bluesky_raw AS
WITH accurateCastOrNull(raw, '$json') AS event
SELECT assumeNotNull(event) AS data, file AS _file
FROM bluesky_queue_rows
WHERE $envelope AND NOT $too_deep AND event IS NOT NULL
    AND lower(hex(SHA256(JSONExtractString(raw, 'did')))) NOT IN (SELECT did_sha256 FROM forgotten_accounts)
SETTINGS $json_settings
COMMENT 'jetstream-ingest';

CREATE MATERIALIZED VIEW IF NOT EXISTS bluesky_queue_unparsed_mv TO bluesky_unparsed AS
WITH $envelope AS sound
SELECT raw, file AS _file,
    if(sound OR $too_deep, 'rejected', 'malformed') AS reason,
    if(reason = 'rejected', 'ClickHouse cannot read it as JSON', 'not a Jetstream event') AS error,
    fromUnixTimestamp64Micro(toInt64OrZero(extract(file, '(\\d{16})\\.csv\\.gz')), 'UTC') AS scrape_ts
FROM bluesky_queue_rows
WHERE NOT sound OR $too_deep OR accurateCastOrNull(raw, '$json') IS NULL
SETTINGS $json_settings
COMMENT 'jetstream-ingest';

CREATE TABLE IF NOT EXISTS bluesky_queue (data String)
ENGINE = S3Queue($bucket)
SETTINGS mode = 'ordered', keeper_path = $keeper_path, buckets = $buckets, processing_threads_num = $threads,
    max_processed_files_before_commit = 1, polling_min_timeout_ms = 500, polling_max_timeout_ms = 5000
COMMENT 'jetstream-ingest $queue_checksum';

CREATE MATERIALIZED VIEW IF NOT EXISTS bluesky_queue_mv TO bluesky_queue_rows AS
(SELECT data AS raw, _file AS file FROM bluesky_queue)
COMMENT 'jetstream-ingest $views_checksum';
