"""The vocabulary, the keyword graph and the ads: their loaders, their in-memory indexes, and query matching."""
