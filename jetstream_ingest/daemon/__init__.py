"""The daemon: wiring, supervision, the scheduler and the HTTP endpoints."""
