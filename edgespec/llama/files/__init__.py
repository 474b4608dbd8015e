"""GGUF files: what they hold and whether they are whole, read without loading their weights."""
