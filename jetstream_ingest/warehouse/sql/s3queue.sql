-- The queue streams as soon as it has a view, so it gets just one, last, when all that lies behind is in place.
CREATE TABLE IF NOT EXISTS bluesky_queue_rows (raw String, file String)
ENGINE = Null
COMMENT 'jetstream-ingest';

-- A view that throws loses whole files without a trace, so both of these go by a cast that cannot.
-- A WHERE does not keep a row from being cast, so a frame past the limits is blanked first.
CREATE MATERIALIZED VIEW IF NOT EXISTS bluesky_queue_events_mv TO bluesky_raw AS
WITH $exceeded AS exceeded, accurateCastOrNull(if(exceeded, '{}', raw), '$json') AS event
SELECT assumeNotNull(event) AS data, file AS _file
FROM bluesky_queue_rows
WHERE $envelope AND NOT exceeded AND event IS NOT NULL
    AND lower(hex(SHA256(JSONExtractString(raw, 'did')))) NOT IN (SELECT did_sha256 FROM forgotten_accounts)
SETTINGS $json_settings
COMMENT 'jetstream-ingest';

CREATE MATERIALIZED VIEW IF NOT EXISTS bluesky_queue_unparsed_mv TO bluesky_unparsed AS
WITH $envelope AS sound, $exceeded AS exceeded
SELECT raw, file AS _file,
    if(sound OR exceeded, 'rejected', 'malformed') AS reason,
    multiIf(exceeded, 'past a limit of shape', reason = 'rejected', 'ClickHouse cannot read it as JSON', 'not a Jetstream event') AS error,
    fromUnixTimestamp64Micro(toInt64OrZero(extract(file, '(\\d{16})\\.csv\\.gz')), 'UTC') AS scrape_ts
FROM bluesky_queue_rows
WHERE NOT sound OR exceeded OR accurateCastOrNull(if(exceeded, '{}', raw), '$json') IS NULL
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
