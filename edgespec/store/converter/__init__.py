"""llama.cpp's own converter from safetensors to GGUF: fetching it, and running it."""
