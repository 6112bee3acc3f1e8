"""Decides which events of an input the store already has, and which stored events the input replaces."""
