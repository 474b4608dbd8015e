# Included in llama.cpp's project. llama-cpp-python forces the common library on, and never loads it.
set(LLAMA_BUILD_COMMON OFF)
