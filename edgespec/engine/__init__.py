"""The public Engine, and the requests, scheduler and caches behind it."""
