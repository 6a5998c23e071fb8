-- name: my_snapshot
-- kind: snapshot
-- grain: kind
-- reads: my_daily
SELECT kind, sum(events) AS total FROM my_daily GROUP BY kind
