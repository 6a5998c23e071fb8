-- name: posts_per_language
-- kind: daily
-- grain: day, language
-- reads: bluesky
-- Posts created, once under each language they declare.
SELECT day, assumeNotNull(declared) AS language, count() AS posts
FROM (
    SELECT day, arrayJoin(arrayDistinct(data.commit.record.langs.:`Array(Nullable(String))`)) AS declared
    FROM $events
    WHERE collection = 'app.bsky.feed.post' AND operation = 'create'
)
WHERE declared != ''
GROUP BY day, language
