"""The prefix cache: in the KV cache, in ordinary memory, and on disk."""
