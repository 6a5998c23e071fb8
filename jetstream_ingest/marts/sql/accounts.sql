-- name: accounts
-- kind: live
-- grain: did
-- reads: bluesky
-- Each account's handle, display name and status. Each of the three is the one with the latest version of its own.
SELECT
    did,
    maxSimpleState(if(kind = 'identity' AND data.identity.handle.:String != '',
        (toUnixTimestamp64Micro(bluesky_ts), assumeNotNull(data.identity.handle.:String)),
        (toInt64(0), ''))) AS last_handle,
    maxSimpleState(if(kind = 'commit',
        (rev, toUInt8(operation = 'delete'), ifNull(data.commit.record.displayName.:String, '')),
        ('', toUInt8(0), ''))) AS last_profile,
    maxSimpleState(if(kind = 'account' AND data.account.active.:Bool IS NOT NULL,
        (toUnixTimestamp64Micro(bluesky_ts), toUInt8(NOT assumeNotNull(data.account.active.:Bool)), ifNull(data.account.status.:String, '')),
        (toInt64(0), toUInt8(0), ''))) AS last_status
FROM $events
WHERE kind IN ('identity', 'account') OR (kind = 'commit' AND collection = 'app.bsky.actor.profile')
GROUP BY did;

SELECT
    did,
    if(last_handle.2 = 'handle.invalid', '', last_handle.2) AS handle,
    last_profile.3 AS display_name,
    toBool(NOT last_status.2) AS active,
    last_status.3 AS status
FROM accounts_state FINAL
