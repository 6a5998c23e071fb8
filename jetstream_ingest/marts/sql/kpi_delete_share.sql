-- name: delete_share
-- kind: kpi
-- grain: hour
-- reads: bluesky
-- The share of commits that are deletes.
SELECT toStartOfHour(bluesky_ts) AS hour, avg(operation = 'delete') AS value
FROM $events
WHERE kind = 'commit'
GROUP BY hour
