-- name: my_daily
-- kind: daily
-- grain: day, kind
-- reads: bluesky
SELECT day, kind, count() AS events FROM $events GROUP BY day, kind
