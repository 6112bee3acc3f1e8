"""Operating a store: the scheduled pipeline, health checks, retention, privacy, roles and the report."""
