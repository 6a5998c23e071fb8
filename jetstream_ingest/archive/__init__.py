"""The archive: the chunk format, the GCS and folder stores, and the lease."""
