"""Audience selection from the published scores, and lift measurement against a holdout."""
