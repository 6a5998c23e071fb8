-- The collections that the most accounts use (an estimate above 65,000).
SELECT event, uniqMerge(users) AS users FROM top_event_types GROUP BY event ORDER BY users DESC, event LIMIT {limit:UInt32}
