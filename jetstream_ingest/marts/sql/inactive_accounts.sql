-- name: inactive_accounts
-- kind: view
-- grain: did
-- reads: accounts
-- Accounts whose content must not be shown, until they come back.
SELECT did, status FROM accounts WHERE NOT active
