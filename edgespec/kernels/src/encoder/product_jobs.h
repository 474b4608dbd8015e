// Products with matrices that lie as the file has them. A pass is wide, so each item can afford to bring its own rows
// into the form that multiplies fastest, in scratch memory. Nothing is kept, and ggml can still read the weights.
#pragma once

#include "compute/jobs.h"
#include "encoder/kernels.h"

namespace edgespec {

// A pass's input as product.h rounds it, in groups of kGroupTokens.
struct RoundedTokens {
    uint32_t* data;
    int64_t tokens, columns;
    size_t row_words;

    RoundedTokens(const Isa& isa, uint32_t* data, int64_t tokens, int64_t columns);
    int64_t groups() const { return divide_up(tokens, kGroupTokens); }
    int count(int64_t group) const { return int(std::min<int64_t>(kGroupTokens, tokens - group * kGroupTokens)); }
    uint32_t* at(int64_t group) const { return data + group * kGroupTokens * row_words; }
    size_t words() const { return groups() * kGroupTokens * row_words; }
    Bytes bytes() const { return {data, words() * sizeof(uint32_t)}; }
};

class RoundTokensJob : public Job {
  public:
    RoundTokensJob(const Isa& isa, Type type, Rows<const uint8_t> input, const RoundedTokens& out);
    void run(int item, float* scratch) const override;

  private:
    const Isa& isa_;
    Type type_;
    Rows<const uint8_t> input_;
    RoundedTokens out_;
};

// How a product is cut into items: by rows, and by groups of tokens too if that leaves threads without work.
struct Panels {
    Panels(const FloatMatrix& matrix, int64_t groups, int threads);

    struct Item {
        int64_t first_row;
        int rows;
        int64_t first_group, end_group;
    };
    Item operator[](int item) const;
    int size() const { return int(divide_up(matrix_rows, rows) * parts); }

    int64_t matrix_rows, groups;
    int rows;       // of an item
    int64_t parts;  // of the groups
};

// For a matrix of floats, or of Q8_0. The output is [token][row].
class RoundedProductJob : public Job {
  public:
    RoundedProductJob(const Isa& isa, const FloatMatrix& matrix, const RoundedTokens& input, float* out, int threads);
    void run(int item, float* scratch) const override;
    size_t scratch_floats() const override { return panels_.rows * input_.row_words; }

  private:
    const Isa& isa_;
    FloatMatrix matrix_;
    RoundedTokens input_;
    float* out_;
    Panels panels_;
};

// For a matrix of one of kFormats, whose rows follow each other. It gives the bits that MultiplyJob does.
class PackingProductJob : public Job {
  public:
    PackingProductJob(const Isa& isa, const FloatMatrix& matrix, const uint8_t* codebook, const Quantized& input,
                      float* out, int threads);
    void run(int item, float* scratch) const override;
    size_t scratch_floats() const override { return divide_up(panel(panels_.rows, nullptr).bytes(), sizeof(float)); }

  private:
    PackedMatrix panel(int rows, float* memory) const;

    const Isa& isa_;
    FloatMatrix matrix_;
    const uint8_t* codebook_;
    Quantized input_;
    float* out_;
    Panels panels_;
};

// A weighted mean of each text's tokens, whose weights are zero outside it. They are added one after the other, so the
// result does not depend on where the text lies.
class PoolJob : public Job {
  public:
    // They are [dimension][token], [text][token] and [text][dimension].
    PoolJob(Rows<const float> states, Rows<const float> weights, int64_t tokens, Rows<float> out);
    void run(int item, float* scratch) const override;

  private:
    Rows<const float> states_, weights_;
    int64_t tokens_;
    Rows<float> out_;
};

}  // namespace edgespec
