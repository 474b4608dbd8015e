"""The wheels, the pin of llama.cpp, and the generated files that are committed."""
