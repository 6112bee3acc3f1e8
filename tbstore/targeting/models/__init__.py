"""Propensity models: the recipes, and their training, storage, scoring and explanation."""
