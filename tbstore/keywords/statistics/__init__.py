"""What is derived from the event log: binned histories, keyword statistics and co-search edges."""
