-- name: posts_per_language
-- kind: daily
-- grain: day, language
-- reads: bluesky
-- Posts created, once under each string in their list of languages.
SELECT day, JSONExtractString(item) AS language, count() AS posts
FROM (
    SELECT day, arrayJoin(arrayDistinct(JSONExtractArrayRaw(ifNull(toJSONString(data.commit.record.langs), '')))) AS item
    FROM $events
    WHERE collection = 'app.bsky.feed.post' AND operation = 'create'
)
WHERE startsWith(item, '"') AND language != ''
GROUP BY day, language
