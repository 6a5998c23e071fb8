-- The most liked posts that mention a topic as a whole word, in any case.
WITH
    -- Other scripts put no space between words.
    '\\p{Latin}\\p{Greek}\\p{Cyrillic}\\p{N}' AS letters,
    concat(
        '(?i)',
        if(match({topic:String}, concat('^[', letters, ']')), concat('(?:^|[^', letters, '])'), ''),
        regexpQuoteMeta({topic:String}),
        if(match({topic:String}, concat('[', letters, ']$')), concat('(?:$|[^', letters, '])'), '')) AS pattern
SELECT
    sum(likes) AS likes,
    any(text) AS text,
    concat('https://bsky.app/profile/', did, '/post/', rkey) AS link
FROM likes_per_post AS liked
JOIN (SELECT uri, did, rkey, text FROM current_posts WHERE match(text, pattern)) AS posts ON posts.uri = liked.uri
GROUP BY link
ORDER BY likes DESC, link
LIMIT {limit:UInt32}
