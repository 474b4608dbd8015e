"""Run GGUF language models fast on a CPU, with speculation that does not change their output."""
