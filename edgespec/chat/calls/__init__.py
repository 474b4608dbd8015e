"""Tool calls: how a model spells them, and the grammar and the parser for that spelling."""
