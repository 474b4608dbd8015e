"""One server for all models. Each runs in a process of its own, since a failed assertion in llama.cpp ends one."""
