-- name: current_follows
-- kind: view
-- grain: did, rkey
-- reads: records, inactive_accounts
-- Follows that have not been undone, between active accounts, each pair once. `subject` is the DID that is followed.
SELECT did, first.2 AS rkey, subject, first.1 AS bluesky_ts
FROM (
    SELECT did, subject, min((bluesky_ts, rkey)) AS first
    FROM records
    WHERE collection = 'app.bsky.graph.follow' AND NOT deleted
        AND did NOT IN (SELECT did FROM inactive_accounts) AND subject NOT IN (SELECT did FROM inactive_accounts)
    GROUP BY did, subject
)
