-- The most liked posts, with their links.
WITH top AS (
    SELECT uri, sum(likes) AS likes
    FROM likes_per_post
    WHERE uri LIKE 'at://%/app.bsky.feed.post/%'
    GROUP BY uri
    HAVING splitByChar('/', uri)[3] NOT IN (SELECT did FROM inactive_accounts)
        AND uri NOT IN (SELECT uri FROM deleted_posts)
        AND lower(hex(SHA256(splitByChar('/', uri)[3]))) NOT IN (SELECT did_sha256 FROM forgotten_accounts)
    ORDER BY likes DESC, uri
    LIMIT {limit:UInt32}
)
SELECT
    likes,
    text,
    replaceRegexpOne(top.uri, '^at://(.*)/app.bsky.feed.post/', 'https://bsky.app/profile/\\1/post/') AS link
FROM (SELECT uri, text FROM current_posts) AS posts
RIGHT JOIN top ON top.uri = posts.uri
ORDER BY likes DESC, link
