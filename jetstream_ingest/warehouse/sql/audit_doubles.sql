-- The rows of gold in $scope that are not the first of their event: as many as fit into one statement.
SELECT dedup_hash, extra.1, extra.2
FROM (
    SELECT dedup_hash, arrayJoin(arrayPopFront(arraySort(groupUniqArray((_block_number, _block_offset))))) AS extra
    FROM bluesky
    WHERE $scope
    GROUP BY bluesky_ts, dedup_hash
)
LIMIT 5000;
