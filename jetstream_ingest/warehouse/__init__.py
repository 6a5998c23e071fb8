"""Our tables: the schema, job state, the run log, the ways into bronze, the flush and retention."""
