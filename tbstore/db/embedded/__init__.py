"""The Postgres server that tbstore runs for a store in a directory."""
