-- name: deleted_posts
-- kind: view
-- grain: uri
-- reads: records
-- Posts that their authors have deleted.
SELECT concat('at://', did, '/app.bsky.feed.post/', rkey) AS uri
FROM records
WHERE collection = 'app.bsky.feed.post' AND deleted
