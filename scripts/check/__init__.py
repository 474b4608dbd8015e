"""Whether edgespec agrees with llama.cpp and Ollama, on their own material."""
