"""The experiments of Aly et al. on temporal features, repeated on a store's campaigns."""
