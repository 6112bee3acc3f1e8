"""Event ingestion: reads, validates and stages event files, and writes daily counts."""
