"""ClickHouse: the client, the embedded engine, the schema, and the way from bronze to gold."""
