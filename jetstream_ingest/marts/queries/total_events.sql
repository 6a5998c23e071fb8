-- How many events gold holds.
SELECT count() AS events FROM bluesky
