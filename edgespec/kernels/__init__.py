"""The native kernels (src/) and their loader."""
