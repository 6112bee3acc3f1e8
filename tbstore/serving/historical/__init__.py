"""The parts of the offline store, which serves `get_historical_features`."""
