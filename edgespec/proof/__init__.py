"""Evidence that speculation is exact: `edgespec check` on real files, and `edgespec simulate` on toy ones."""
