"""Labelled examples, their splits, and the model inputs that are computed for them."""
