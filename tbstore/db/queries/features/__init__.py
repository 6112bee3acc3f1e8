"""Queries on activity, the catalogue and published features."""
