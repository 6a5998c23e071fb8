-- name: displayName_per_user
-- kind: view
-- grain: did
-- reads: accounts
-- The latest display name of each active account that has one.
SELECT did, display_name AS displayName FROM accounts WHERE display_name != '' AND active
