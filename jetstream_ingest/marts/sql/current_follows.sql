-- name: current_follows
-- kind: view
-- grain: did, rkey
-- reads: records
-- Follows that have not been undone. `subject` is the DID that is followed.
SELECT did, rkey, subject, bluesky_ts FROM records WHERE collection = 'app.bsky.graph.follow' AND NOT deleted
