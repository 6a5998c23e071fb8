"""Marts: the registry of SQL files, the runner that keeps their tables right, and the named queries."""
