#include "ggml/codebooks.h"

#include <map>
#include <set>
#include <vector>

#include "ggml/ggml_abi.h"

namespace edgespec {
namespace {

// A unit of each of these types begins with its scale, and then the low byte of its first index.
struct Shape {
    Type type;
    int entries, weights;  // of the codebook, and of an entry
    int top_at;            // the byte whose low bits are the rest of that index
};
constexpr Shape kShapes[] = {
    {Type::IQ1_S, 2048, 8, 34}, {Type::IQ2_XXS, 256, 8, 3}, {Type::IQ2_XS, 512, 8, 3},
    {Type::IQ2_S, 1024, 8, 66}, {Type::IQ3_XXS, 256, 4, 3}, {Type::IQ3_S, 512, 4, 66},
};
constexpr int kUnitColumns = 256;

std::vector<uint8_t> read_codebook(const Shape& shape) {
    std::vector<float> weights;
    for (int index = 0; index < shape.entries; index++) {
        alignas(8) uint8_t unit[kUnitColumns] = {0x00, 0x3c, uint8_t(index)};  // a scale of 1, and no negative sign
        unit[shape.top_at] = uint8_t(index >> 8);
        float row[kUnitColumns];
        abi::ggml.type_traits(shape.type)->to_float(unit, row, kUnitColumns);
        weights.insert(weights.end(), row, row + shape.weights);
    }
    const std::set<float> values(weights.begin(), weights.end());
    std::vector<uint8_t> ranks;
    for (const float weight : weights) ranks.push_back(uint8_t(std::distance(values.begin(), values.find(weight))));
    return ranks;
}

}  // namespace

const uint8_t* codebook_of(Type type) {
    if (!kFormats[format_of(type)].has_codebook()) return nullptr;
    static const auto codebooks = [] {
        std::map<Type, std::vector<uint8_t>> all;
        for (const Shape& shape : kShapes) all[shape.type] = read_codebook(shape);
        return all;
    }();
    return codebooks.at(type == Type::IQ1_M ? Type::IQ1_S : type).data();
}

}  // namespace edgespec
