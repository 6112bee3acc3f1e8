"""Campaign definitions: what counts as a conversion, and within how many days."""
