-- name: current_likes
-- kind: view
-- grain: did, rkey
-- reads: records
-- Likes that have not been undone. `subject` is the URI of what was liked.
SELECT did, rkey, subject, bluesky_ts FROM records WHERE collection = 'app.bsky.feed.like' AND NOT deleted
