// Stands in for the memory of a context with recurrent layers. llama.cpp would cut a pass into several, so that each
// has texts of equal lengths, and would keep their states. This one leaves the pass whole, and keeps only the cells of
// attention. The graph is told that the pass is one text, and states.h does the rest.
#include <cstring>
#include <typeinfo>

#include "ggml/plugin.h"
#include "ggml/states.h"

namespace edgespec {
namespace {

using namespace abi;

Ubatch as_one_text(Ubatch batch) {
    batch.has_equal_sequences = true;
    batch.sequence_tokens = batch.tokens;
    batch.sequences = 1;
    return batch;
}

// The graph takes these for llama.cpp's own classes, and reads their fields. A batch is never wider than one pass.
struct HybridPass : HybridContext {
    HybridPass(ContextPointer cells, ContextPointer state) {
        attention = std::move(cells);
        recurrent = std::move(state);
        if (attention->get_status() == kMemoryIsReady) batches = {as_one_text(attention->get_ubatch())};
    }
    bool next() override { return false; }
    bool apply() override { return attention->apply(); }
    const Ubatch& get_ubatch() const override { return batches[0]; }
    int get_status() const override { return attention->get_status(); }
};

struct RecurrentPass : RecurrentContext {
    RecurrentPass(Memory* states, const Ubatch& batch) {
        memory = states;
        batches = {as_one_text(batch)};
        is_full = true;
    }
    bool next() override { return false; }
    bool apply() override { return true; }
    const Ubatch& get_ubatch() const override { return batches[0]; }
    int get_status() const override { return kMemoryIsReady; }
};

class CellsOnly : public Memory {
  public:
    // `cells` is null for a model with no attention. It and `recurrent` are parts of `stock`.
    CellsOnly(Memory* stock, Memory* cells, Memory* recurrent, const Isa& isa)
        : states(isa, *static_cast<RecurrentMemory*>(recurrent)), stock_(stock), cells_(cells), recurrent_(recurrent) {}

    ContextPointer init_batch(BatchSplitter& splitter, uint32_t width, bool whole_sequences) override {
        if (cells_)
            return std::make_unique<HybridPass>(cells_->init_batch(splitter, width, whole_sequences),
                                                recurrent_->init_full());
        ggml.split_reset(&splitter);
        return std::make_unique<RecurrentPass>(recurrent_, ggml.split_simple(&splitter, width));
    }
    ContextPointer init_full() override { return stock_->init_full(); }
    ContextPointer init_update(void* context, bool optimize) override { return stock_->init_update(context, optimize); }
    bool get_can_shift() const override { return false; }
    std::map<BufferType*, size_t> memory_breakdown() const override { return stock_->memory_breakdown(); }

    bool seq_rm(int id, int begin, int end) override { return !cells_ || cells_->seq_rm(id, begin, end); }
    int seq_pos_min(int id) const override { return cells_ ? cells_->seq_pos_min(id) : -1; }
    int seq_pos_max(int id) const override { return cells_ ? cells_->seq_pos_max(id) : -1; }
    void clear(bool data) override { on_cells(&Memory::clear, data); }
    void seq_cp(int from, int to, int begin, int end) override { on_cells(&Memory::seq_cp, from, to, begin, end); }
    void seq_keep(int id) override { on_cells(&Memory::seq_keep, id); }
    void seq_add(int id, int begin, int end, int by) override { on_cells(&Memory::seq_add, id, begin, end, by); }
    void seq_div(int id, int begin, int end, int by) override { on_cells(&Memory::seq_div, id, begin, end, by); }
    void state_write(void* io, int id, uint32_t flags) const override { on_cells(&Memory::state_write, io, id, flags); }
    void state_read(void* io, int id, uint32_t flags) override { on_cells(&Memory::state_read, io, id, flags); }

    States states;

  private:
    template <class Method, class... Arguments>
    void on_cells(Method method, Arguments... arguments) const {
        if (cells_) (cells_->*method)(arguments...);
    }

    std::unique_ptr<Memory> stock_;
    Memory *cells_, *recurrent_;
};

void raise_sequences(const Memory* cache, uint32_t count) {
    const char* kind = typeid(*cache).name();
    if (std::strcmp(kind, kPlainCache) == 0) static_cast<PlainCache*>(const_cast<Memory*>(cache))->sequences = count;
    for (int i = 0; i < kCachePartCount; i++) {
        if (std::strcmp(kind, kCacheParts[i].owner) == 0) raise_sequences(ggml.cache_part[i](cache), count);
    }
}

// The field of a llama_context that owns its memory, which is not null. No other field points there.
Memory** field_of(void* context, const Memory* memory) {
    Memory** field = static_cast<Memory**>(context);
    while (*field != memory) field++;
    return field;
}

}  // namespace

bool take_over_states(Attachment& attachment, void* context, int slots) {
    Memory *const stock = ggml.get_memory(context), *cells = nullptr, *recurrent = stock;
    const auto is = [&](const char* kind) { return stock && std::strcmp(typeid(*stock).name(), kind) == 0; };
    if (is(kHybridMemory) || is(kWindowedHybridMemory)) {
        cells = static_cast<HybridMemory*>(stock)->attention.get();
        recurrent = static_cast<HybridMemory*>(stock)->recurrent.get();
        raise_sequences(cells, slots);
    } else if (!is(kRecurrentMemory)) {
        return false;
    }
    CellsOnly* memory = new CellsOnly(stock, cells, recurrent, *attachment.isa);
    *field_of(context, stock) = memory;
    attachment.memory = cells;
    attachment.states = &memory->states;
    return true;
}

}  // namespace edgespec
