-- The collections with the most records created.
SELECT event, sum(count) AS count FROM top_event_types GROUP BY event ORDER BY count DESC, event LIMIT {limit:UInt32}
