-- name: likes_per_post_about_clickhouse
-- kind: view
-- grain: day, uri, cid
-- reads: likes_per_post, cid_to_text
-- Likes of the posts that mention ClickHouse, whichever of the two arrived first.
SELECT day, uri, cid, likes FROM likes_per_post WHERE cid IN (SELECT cid FROM cid_to_text WHERE about_clickhouse)
