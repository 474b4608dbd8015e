"""`edgespec train`. Only this package uses torch, and only its command imports it."""
