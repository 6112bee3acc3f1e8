"""The seeded event simulator."""
