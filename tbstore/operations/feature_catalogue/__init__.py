"""The catalogue of features: their definitions, versions, users and distributions."""
