"""Queries on campaigns, scores, audiences and studies."""
