"""From model names to files."""
