-- name: my_live
-- kind: live
-- grain: did
-- reads: bluesky
SELECT did, maxSimpleState(bluesky_ts) AS at FROM $events GROUP BY did
