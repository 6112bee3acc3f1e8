"""The nine features: their settings and catalogue, the refresh, and reads for training and serving."""
