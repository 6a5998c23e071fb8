-- name: my_source
-- kind: source
-- grain: id
-- env: MY_COHORT
SELECT 'did:plc:u1' AS id, {MY_COHORT:String} AS cohort
