"""Low-latency reads of the published day, by key."""
