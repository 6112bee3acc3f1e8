"""Queries on loads, counts and pushes."""
