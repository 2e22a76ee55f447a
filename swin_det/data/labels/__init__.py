"""Label formats, their checks, and splits."""
