-- name: my_retired
-- kind: daily
-- grain: day
-- reads: bluesky
SELECT day, count() AS events FROM $events GROUP BY day
