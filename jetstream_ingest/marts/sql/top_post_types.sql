-- name: top_post_types
-- kind: view
-- grain: day, collection
-- reads: top_event_types
-- top_event_types under its other published name.
SELECT day, event AS collection, posts, users FROM top_event_types
