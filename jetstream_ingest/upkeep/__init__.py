"""The jobs that need both the archive and the warehouse: loading, auditing, forgetting and reporting."""
