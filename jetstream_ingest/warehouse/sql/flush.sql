-- Moves the rows of $source in $scope to gold. It can be killed and repeated at will.
INSERT INTO bluesky (data, kind, bluesky_ts, dedup_hash)
SELECT data, kind, bluesky_ts, dedup_hash
FROM $source
PREWHERE ($scope) AND (bluesky_ts, dedup_hash) NOT IN (
    SELECT bluesky_ts, dedup_hash FROM bluesky WHERE $probe)
LIMIT 1 BY bluesky_ts, dedup_hash;
