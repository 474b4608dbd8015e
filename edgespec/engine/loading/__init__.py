"""From what a user names to loaded models."""
