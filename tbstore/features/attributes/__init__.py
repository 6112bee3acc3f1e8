"""User attributes with history: reading a file, typing its columns, and merging it into the stored history."""
