// Wraps the CPU backend of a context whose model uses our kernels, so that its graphs are translated before they run.
#include <new>

#include "ggml/program.h"

namespace edgespec {
namespace {

using namespace abi;

Backend* (*stock_init)(Device*, const char*);

// It copies the stock backend's identity and state, so llama.cpp sets threads on it as usual.
struct Wrapper : Backend {
    Wrapper(Backend* stock, Attachment& attachment) : Backend(*stock), stock(stock), program(attachment) {}

    Backend* stock;
    Program program;
};

int compute(Backend* backend, Graph* graph) {
    Wrapper* wrapper = static_cast<Wrapper*>(backend);
    try {
        std::optional<Graph> translated = wrapper->program.translate(*graph);
        if (!translated) return kFailed;
        return translated->n_nodes ? wrapper->stock->graph_compute(wrapper->stock, &*translated) : 0;
    } catch (const std::bad_alloc&) {
        return kOutOfMemory;
    }
}

void release(Backend* backend) {
    Wrapper* wrapper = static_cast<Wrapper*>(backend);
    wrapper->stock->free(wrapper->stock);
    delete wrapper;
}

Backend* init(Device* device, const char* params) {
    Backend* stock = stock_init(device, params);
    if (!stock || !loading || (loading->matrices == 0 && !loading->is_encoder)) return stock;
    Wrapper* wrapper = new Wrapper(stock, *loading);
    wrapper->graph_compute = compute;
    wrapper->graph_optimize = [](Backend* self, Graph* graph, void*) {
        static_cast<Wrapper*>(self)->program.reorder(*graph);
    };
    wrapper->free = release;
    return wrapper;
}

}  // namespace

void install_backend() {
    stock_init = ggml.cpu->init_backend;
    ggml.cpu->init_backend = init;
}

}  // namespace edgespec
