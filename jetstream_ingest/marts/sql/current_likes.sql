-- name: current_likes
-- kind: view
-- grain: did, rkey
-- reads: records, inactive_accounts
-- Likes that have not been undone, between active accounts, each pair once. `subject` is the URI of what was liked.
SELECT did, first.2 AS rkey, subject, first.1 AS bluesky_ts
FROM (
    SELECT did, subject, min((bluesky_ts, rkey)) AS first
    FROM records
    WHERE collection = 'app.bsky.feed.like' AND NOT deleted
        AND did NOT IN (SELECT did FROM inactive_accounts) AND splitByChar('/', subject)[3] NOT IN (SELECT did FROM inactive_accounts)
    GROUP BY did, subject
)
