"""Campaigns, their propensity models and their audiences. `api` has the entry points."""
