// What loader.py calls.
#include "ggml/plugin.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace edgespec;

thread_local Attachment* edgespec::loading = nullptr;

// Hooks into a loaded libllama, once. Returns null, or what does not match.
EXPORT const char* edgespec_install(void* library, void* cpu_library) {
    static const char* const mismatch = [&] {
        const char* problem = abi::resolve(library, cpu_library);
        if (!problem) {
            install_weights();
            install_backend();
        }
        return problem;
    }();
    return mismatch;
}

EXPORT const Isa* edgespec_isa(int index) { return supported_isa(index); }

EXPORT const char* edgespec_isa_name(const Isa* isa) { return isa->name; }

// Models and contexts that this thread makes from now on use the kernels; null for the stock ones.
EXPORT void edgespec_set_loading(Attachment* attachment) { loading = attachment; }

EXPORT void edgespec_read_memory(const Isa* isa, const uint8_t* data, size_t size, int way) {
    isa->read_memory(data, size, way);
}

EXPORT int64_t edgespec_multiply_add(const Isa* isa, int64_t rounds) { return isa->multiply_add(rounds); }
