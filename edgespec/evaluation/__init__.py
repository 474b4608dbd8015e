"""Measures speed and tests exactness: the work of `bench`, `check` and `simulate`."""
