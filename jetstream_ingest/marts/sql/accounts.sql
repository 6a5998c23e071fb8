-- name: accounts
-- kind: live
-- grain: did
-- reads: bluesky, bluesky_dlq
-- Each account's handle, display name and status. Each of the three is the one with the latest version of its own.
WITH
    -- An event with no believable time goes by its delivery.
    toUnixTimestamp64Micro(if(
        bluesky_ts >= toDateTime('2022-11-01', 'UTC') AND bluesky_ts < scrape_ts + INTERVAL 20 MINUTE, bluesky_ts, scrape_ts)) AS at,
    if(kind = 'identity', ifNull(data.identity.handle.:String, ''), '') AS claimed
SELECT
    did,
    maxSimpleState((if(claimed = '', 0, at), claimed)) AS last_handle,
    maxSimpleState(if(kind = 'commit',
        (rev, toUInt8(operation = 'delete'), ifNull(data.commit.record.displayName.:String, '')),
        ('', toUInt8(0), ''))) AS last_profile,
    maxSimpleState(if(kind = 'account' AND data.account.active.:Bool IS NOT NULL,
        (at, toUInt8(NOT assumeNotNull(data.account.active.:Bool)), ifNull(data.account.status.:String, '')),
        (toInt64(0), toUInt8(0), ''))) AS last_status,
    maxMapSimpleState(mapFilter((name, _) -> name != '', map(lower(claimed), at))) AS claims
FROM $events
WHERE kind IN ('identity', 'account') OR (kind = 'commit' AND collection = 'app.bsky.actor.profile')
GROUP BY did;

SELECT
    did,
    -- A handle belongs to whoever claimed it last, even if they have moved on since.
    if(last_handle.2 != 'handle.invalid' AND (lower(last_handle.2), did) IN (
        SELECT name, argMax(did, (at, did)) FROM accounts_state ARRAY JOIN claims.keys AS name, claims.values AS at GROUP BY name),
        last_handle.2, '') AS handle,
    last_profile.3 AS display_name,
    toBool(NOT last_status.2) AS active,
    last_status.3 AS status
FROM accounts_state FINAL
