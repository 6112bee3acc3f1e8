"""Small helpers that depend on no other part of tbstore."""
