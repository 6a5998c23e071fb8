-- name: my_kpi
-- kind: kpi
-- grain: hour
-- reads: bluesky
SELECT toStartOfHour(bluesky_ts) AS hour, count() AS value FROM $events WHERE kind = 'commit' GROUP BY hour
