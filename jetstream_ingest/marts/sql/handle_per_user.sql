-- name: handle_per_user
-- kind: view
-- grain: did
-- reads: accounts
-- The latest handle of each account that has told one.
SELECT did, handle FROM accounts WHERE handle != ''
