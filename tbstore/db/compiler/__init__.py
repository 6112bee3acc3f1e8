"""Compiles the definition of a feature view to SQL. docs/storage.md describes what it generates."""
