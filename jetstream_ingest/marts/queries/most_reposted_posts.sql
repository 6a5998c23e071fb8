-- The most reposted posts, with their links.
WITH top AS (
    SELECT uri, sum(reposts) AS reposts
    FROM reposts_per_post
    WHERE uri LIKE 'at://%/app.bsky.feed.post/%'
    GROUP BY uri
    HAVING splitByChar('/', uri)[3] NOT IN (SELECT did FROM inactive_accounts)
        AND uri NOT IN (SELECT uri FROM deleted_posts)
        AND lower(hex(SHA256(splitByChar('/', uri)[3]))) NOT IN (SELECT did_sha256 FROM forgotten_accounts)
    ORDER BY reposts DESC, uri
    LIMIT {limit:UInt32}
)
SELECT
    reposts,
    text,
    replaceRegexpOne(top.uri, '^at://(.*)/app.bsky.feed.post/', 'https://bsky.app/profile/\\1/post/') AS link
FROM (SELECT uri, text FROM current_posts) AS posts
RIGHT JOIN top ON top.uri = posts.uri
ORDER BY reposts DESC, link
