// The kernels cut into items that any thread may run, in any order, with the same result.
#pragma once

#include <algorithm>
#include <vector>

#include "isa/isa.h"
#include "compute/pack.h"
#include "compute/team.h"

namespace edgespec {

// A stretch of memory.
struct Bytes {
    const uint8_t* begin = nullptr;
    const uint8_t* end = nullptr;

    Bytes() = default;
    Bytes(const void* data, size_t size) : begin(static_cast<const uint8_t*>(data)), end(begin + size) {}
    bool overlaps(const Bytes& other) const { return begin < other.end && other.begin < end; }
};

// Rows of T in up to three dimensions, as ggml lays them out: row(i) counts through all of them.
template <class T>
struct Rows {
    uint8_t* data;
    int64_t counts[3];
    size_t strides[3];

    int64_t size() const { return counts[0] * counts[1] * counts[2]; }
    T* at(int64_t i, int64_t j, int64_t k) const {
        return reinterpret_cast<T*>(data + i * strides[0] + j * strides[1] + k * strides[2]);
    }
    T* row(int64_t i) const { return at(i % counts[0], i / counts[0] % counts[1], i / counts[0] / counts[1]); }
};

// Floats below which a job stays on one thread: waking the others would cost more than it saves.
constexpr int64_t kSoloFloats = 4096;

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Weights {
    Tile start = {};
    size_t bytes = 0;  // in each of the two streams
};

// How far ahead of its work, in each of the two streams, a thread prefetches weights.
constexpr int64_t kAheadBytes = 6144;
// Of weights that a thread fetches while it waits at a barrier; half of a small second-level cache.
constexpr size_t kEarlyBytes = 256 << 10;

// How many of `pieces`, which have piece_bytes of weights and piece_rows rows each, make one item.
int64_t pieces_per_item(int64_t pieces, int64_t piece_bytes, int64_t piece_rows, int64_t tokens, int threads);

class Job {
  public:
    virtual ~Job() = default;
    virtual void run(int item, float* scratch) const = 0;
    virtual size_t scratch_floats() const { return 0; }
    virtual bool has_weights() const { return false; }
    // The weights that a thread will begin with. It asks while it waits for the jobs before this one, to fetch them
    // early.
    virtual Weights first_weights(int /*thread*/, int /*threads*/) const { return {}; }

    // For a job whose items depend on what an earlier job finds.
    virtual int items_in_this_pass() const { return items; }

    int items = 1;  // if 1, the job runs on the first thread in every pass
};

// A pass's input, quantised for one format: [group of kMaxTokens][block][token].
struct Quantized {
    Activation* data;
    int64_t tokens, blocks;

    // The number of tokens in a token's group, which is the distance between its blocks.
    int width(int64_t token) const { return int(std::min<int64_t>(kMaxTokens, tokens - token + token % kMaxTokens)); }
    Activation* at(int64_t token) const { return data + (token - token % kMaxTokens) * blocks + token % kMaxTokens; }
    Bytes bytes() const { return {data, tokens * blocks * sizeof(Activation)}; }
};

class QuantizeJob : public Job {
  public:
    // `arrange` is the instruction set's, or null for experts, which arrange the tokens that they gather.
    QuantizeJob(const MatrixKernels& kernels, Arrange arrange, Rows<const float> input, const Quantized& out,
                int threads);
    void run(int item, float* scratch) const override;

  private:
    const MatrixKernels& kernels_;
    Arrange arrange_;
    Rows<const float> input_;
    Quantized out_;
    int parts_;  // of each group of tokens
};

struct Product {
    PackedMatrix matrix;
    Quantized input;
    float* out;    // [token][matrix.rows]
    int64_t rows;  // to compute: all of them, or a multiple of the tile
};

// Several matrices times the same tokens, as one run of tiles.
class MultiplyJob : public Job {
  public:
    MultiplyJob(const Isa& isa, std::vector<Product> products, int threads);
    void run(int item, float* scratch) const override;
    bool has_weights() const override { return true; }
    Weights first_weights(int thread, int threads) const override;

  private:
    int items_of(const Product& product) const;
    // The product that an item belongs to; `item` becomes its number within that product.
    const Product& locate(int& item) const;

    const Isa& isa_;
    std::vector<Product> products_;
    int64_t tiles_per_item_;
};

constexpr int kShortlistGroup = 32;  // rows; a multiple of every instruction set's tile

// The rows past product.rows of a draft's output matrix: those in a wanted group are computed, the rest are -infinity.
class ShortlistJob : public Job {
  public:
    ShortlistJob(const Isa& isa, const Product& product, const uint8_t* wanted, int threads);
    void run(int item, float* scratch) const override;

  private:
    const Isa& isa_;
    Product product_;
    const uint8_t* wanted_;  // a flag for each group of the whole matrix; may change between passes
};

// Looks tokens up in a packed embedding matrix.
class EmbedJob : public Job {
  public:
    EmbedJob(const Isa& isa, PackedMatrix matrix, const int32_t* ids, int count, float* out);
    void run(int item, float* scratch) const override;

  private:
    const Isa& isa_;
    PackedMatrix matrix_;
    const int32_t* ids_;
    float* out_;
};

}  // namespace edgespec
