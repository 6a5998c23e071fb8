"""The HTTP endpoints and the status page."""
