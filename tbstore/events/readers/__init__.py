"""Opens input files, detects their format and layout, and scans them with DuckDB."""
