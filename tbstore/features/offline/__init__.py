"""Point-in-time reads of feature views, for any past day."""
