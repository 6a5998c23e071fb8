-- name: cid_to_text
-- kind: view
-- grain: did, cid
-- reads: current_posts
-- The text of the posts that may be shown.
SELECT cid, did, text, toBool(match(text, '(?i)(?:^|[^\\p{Latin}\\p{Greek}\\p{Cyrillic}\\p{N}])clickhouse(?:$|[^\\p{Latin}\\p{Greek}\\p{Cyrillic}\\p{N}])')) AS about_clickhouse
FROM current_posts
