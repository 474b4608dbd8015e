"""How fast one part of edgespec is."""
