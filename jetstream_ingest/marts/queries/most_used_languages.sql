-- The languages with the most posts.
SELECT language, sum(posts) AS posts FROM posts_per_language GROUP BY language ORDER BY posts DESC, language LIMIT {limit:UInt32}
