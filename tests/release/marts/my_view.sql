-- name: my_view
-- kind: view
-- grain: kind
-- reads: my_snapshot
SELECT kind, total FROM my_snapshot
