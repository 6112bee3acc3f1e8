"""Maps input columns to event fields, and builds the SQL that parses and validates each row."""
