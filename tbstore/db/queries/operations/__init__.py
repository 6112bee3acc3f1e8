"""Queries on runs, erasure, retention and roles."""
