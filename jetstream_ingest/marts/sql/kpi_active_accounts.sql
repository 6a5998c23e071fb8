-- name: active_accounts
-- kind: kpi
-- grain: hour
-- reads: bluesky
-- Accounts that created, updated or deleted a record.
SELECT toStartOfHour(bluesky_ts) AS hour, uniqExact(did) AS value
FROM $events
WHERE kind = 'commit'
GROUP BY hour
