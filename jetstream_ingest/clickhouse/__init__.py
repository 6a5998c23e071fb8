"""Talking to ClickHouse: the client, and the embedded engine's launcher and server."""
