"""Holds validated rows on disk, dictionary-encoded, until they are written to the store."""
