-- name: records
-- kind: live
-- grain: collection, did, rkey
-- reads: bluesky, bluesky_dlq
-- The latest version of each record, or its deletion. `rev` rises as text, whether or not it is a clock.
SELECT
    collection,
    did,
    rkey,
    maxSimpleState((
        rev,
        toUInt8(multiIf(operation = 'delete', 2, operation = 'update', 1, 0)),
        bluesky_ts,
        dedup_hash,
        cid,
        coalesce(data.commit.record.subject.uri.:String, data.commit.record.subject.:String, ''),
        ifNull(data.commit.record.text.:String, ''))) AS latest
FROM $events
WHERE kind = 'commit'
GROUP BY collection, did, rkey;

SELECT
    collection,
    did,
    rkey,
    latest.1 AS rev,
    toBool(latest.2 = 2) AS deleted,
    latest.3 AS bluesky_ts,
    latest.4 AS dedup_hash,
    latest.5 AS cid,
    latest.6 AS subject
FROM records_state FINAL
