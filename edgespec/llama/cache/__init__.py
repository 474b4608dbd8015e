"""A llama.cpp context's KV cache, as slots."""
