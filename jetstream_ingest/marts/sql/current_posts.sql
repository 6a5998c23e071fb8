-- name: current_posts
-- kind: view
-- grain: uri
-- reads: records, inactive_accounts
-- Posts that may be shown: the latest version of each, unless it is deleted or its account inactive.
SELECT
    concat('at://', did, '/app.bsky.feed.post/', rkey) AS uri,
    did,
    rkey,
    latest.5 AS cid,
    latest.3 AS bluesky_ts,
    latest.7 AS text
FROM records_state FINAL
WHERE collection = 'app.bsky.feed.post' AND latest.2 != 2 AND did NOT IN (SELECT did FROM inactive_accounts)
