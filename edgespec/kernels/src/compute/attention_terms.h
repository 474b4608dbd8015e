// Turns queries, keys and values into the terms that attention multiplies.
//
// On x86 a term is two neighbouring numbers as 16-bit integers, of which one instruction multiplies twice as many as of
// floats. Each query, key and value has a scale of its own. ARM has no such instruction, so there a term is one float.
//
//   queries    [row][term of dimensions]
//   keys       [term of dimensions][column]
//   values     [term of columns][dimension]       the dimensions in the order that `interleave` leaves
//
// Rounding a cell costs more than a few queries' work on it. So keys and values are rounded once, as they enter the KV
// cache, and take the place of its halves. The lowest bits of a head's first eight integers spell its scale:
//
//   scale      | 6 bits of exponent | 2 bits of fraction |
//
// The cells of any other cache are rounded each time that they are read.
#pragma once

namespace edgespec {
namespace {

constexpr bool kRoundsTerms = kTermDepth > 1;
constexpr int kStep = kTermDepth * kLanes;  // numbers in a vector of terms

// The largest integers. No sum can overflow: a row weighs at most kSpanPositions values at a time, and the magnitudes
// of a query add up to at most kQuerySum.
constexpr float kCellPeak = 4095, kQueryPeak = 32767, kQuerySum = 1 << 19, kWeightPeak = 8191;
static_assert(double(kCellPeak) * kQuerySum < 0x1p31 && double(kCellPeak) * kWeightPeak * kSpanPositions < 0x1p31);
constexpr float kSmallestQuery = 1e-15f;           // peak that is scaled for, so that products of scales stay normal
constexpr uint32_t kFirstScale = (127 - 48) << 2;  // the top bits of the float 2^-48

inline int round_up(int size, int multiple) { return (size + multiple - 1) / multiple * multiple; }
inline Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// Lane j of vector k changes places with lane k of vector j.
inline void transpose(Floats (&vectors)[kLanes]) {
    Floats fours[kQuads][4];
    repeat<kLanes>([&](int i) { fours[i / 4][i % 4] = vectors[i]; });
    repeat<kQuads>([&](int k) { transpose_in_quads(fours[k]); });
    repeat<4>([&](int c) {
        Floats quads[kQuads];
        repeat<kQuads>([&](int k) { quads[k] = fours[k][c]; });
        transpose_quads(quads);
        repeat<kQuads>([&](int j) { vectors[4 * j + c] = quads[j]; });
    });
}

// Lane k joins all the lanes of vectors[k].
template <class Join>
inline Floats fold(const Floats* vectors, Join join) {
    Floats quads[kQuads];
    repeat<kQuads>([&](int k) {
        Floats four[4];
        repeat<4>([&](int c) { four[c] = vectors[4 * k + c]; });
        transpose_in_quads(four);
        quads[k] = join(join(four[0], four[1]), join(four[2], four[3]));
    });
    transpose_quads(quads);
    repeat<kQuads - 1>([&](int k) { quads[0] = join(quads[0], quads[k + 1]); });
    return quads[0];
}

inline Floats peaks_of(const Floats* vectors) {
    return fold(vectors, [](Floats a, Floats b) { return max(a, b); });
}

// number(i) gives kLanes of the `size` numbers, which is a multiple of kStep.
template <class Number>
inline float peak_of(Number number, int size) {
    Floats peaks = {};
    for (int i = 0; i < size; i += kLanes) peaks = max(peaks, magnitude(number(i)));
    return largest_lane(peaks);
}

template <class Number>
inline void write_terms(Number number, int size, float factor, uint32_t* terms) {
    for (int i = 0; i < size; i += kStep, terms += kLanes) {
        Floats numbers[kTermDepth];
        repeat<kTermDepth>([&](int half) { numbers[half] = number(i + half * kLanes) * factor; });
        store(terms, to_terms(numbers));
    }
}

// Copies floats, and adds zeros up to a multiple of kStep. Returns the copy's `number` function.
inline auto padded_copy(const float* floats, int size, float* room) {
    __builtin_memset(room + round_up(size, kStep) - kStep, 0, 4 * kStep);
    __builtin_memcpy(room, floats, 4 * size);
    return [room](int i) { return load<Floats>(room + i); };
}

// Returns the query's scale.
inline float round_query(const float* query, int size, float* room, uint32_t* terms) {
    const auto number = padded_copy(query, size, room);
    size = round_up(size, kStep);
    Floats sums = {};
    for (int i = 0; i < size; i += kLanes) sums += magnitude(number(i));
    float sum = 0;
    repeat<kLanes>([&](int lane) { sum += sums[lane]; });
    const float by_peak = (peak_of(number, size) + kSmallestQuery) / kQueryPeak;
    const float by_sum = sum / (kQuerySum - size);  // rounding may add to each
    const float scale = !kRoundsTerms ? 1 : by_peak > by_sum ? by_peak : by_sum;
    write_terms(number, size, 1 / scale, terms);
    return scale;
}

inline float scale_of(uint32_t code) {
    const uint32_t bits = (code + kFirstScale) << 21;
    return load<float>(&bits);
}

// Of the smallest scale that leaves the integers room to move by one.
inline uint32_t scale_code(float peak) {
    const float least = peak * (1 / (kCellPeak - 1));
    const int code = int((load<uint32_t>(&least) + (1 << 21) - 1) >> 21) - int(kFirstScale);
    return code < 0 ? 0 : code > 255 ? 255 : code;
}

// Writes one head of a key or a value as the KV cache keeps it. `room` is for twice its padded size.
[[maybe_unused]] void round_cell(const float* floats, int size, int16_t* out, float* room) {
    const auto number = padded_copy(floats, size, room);
    const int padded = round_up(size, kStep);
    const uint32_t code = scale_code(peak_of(number, padded));
    const float factor = 1 / scale_of(code);
    write_terms(number, padded, factor, reinterpret_cast<uint32_t*>(room + padded));
    __builtin_memcpy(out, room + padded, 2 * size);
    for (int i = 0; i < kScaleBits; i++) {
        const int wrong = (out[i] ^ code >> i) & 1;
        out[i] = int16_t(out[i] + (floats[i] * factor > out[i] ? wrong : -wrong));
    }
}

// How a head lies in the cache.
enum class Form { Rounded, Halves, Bytes };
constexpr Form kUsualForm = kRoundsTerms ? Form::Rounded : Form::Halves;

inline Form form_of(const CacheView& cache) {
    return cache.type == Type::Q8_0 ? Form::Bytes : cache.is_rounded ? Form::Rounded : Form::Halves;
}

inline const uint8_t* block_of(const uint8_t* head, size_t i) { return head + i / kBlock * (2 + kBlock); }

// `size` is a multiple of kStep.
template <Form F, class Byte>
inline float scale_of_head(const Byte* head, int size) {
    if constexpr (!kRoundsTerms) {
        return 1;
    } else if constexpr (F == Form::Rounded) {
        return scale_of(low_bits(head));
    } else if constexpr (F == Form::Halves) {
        return scale_of(scale_code(peak_of([head](int i) { return from_halves(head + 2 * i); }, size)));
    } else {
        uint16_t largest = 0;  // of the blocks' scales. Halves compare as their bits do
        for (int i = 0; i < size; i += kBlock) {
            const uint16_t half = load<uint16_t>(block_of(head, i)) & 0x7fff;
            largest = half > largest ? half : largest;
        }
        return scale_of(scale_code(128 * from_half(largest)));
    }
}

// One head of some neighbouring columns.
template <Form F>
struct HeadCells {
    const uint8_t* const* cells;
    size_t head;  // its offset in a cell
    const float* scales;
    int size;  // a multiple of kStep

    // kStep numbers of a column, from dimension i.
    Floats read(int column, size_t i) const {
        const uint8_t* from = cells[column] + head;
        if constexpr (F == Form::Rounded) return load<Floats>(from + 2 * i);
        float factor = F == Form::Bytes ? from_half(load<uint16_t>(block_of(from, i))) : 1;
        if (kRoundsTerms) factor /= scales[column];
        Floats numbers[kTermDepth];
        repeat<kTermDepth>([&](int half) {
            const size_t at = i + half * kLanes;
            numbers[half] = factor * (F == Form::Bytes ? from_bytes(block_of(from, i) + 2 + at % kBlock)
                                                       : from_halves(from + 2 * at));
        });
        return Floats(to_terms(numbers));
    }

    // As keys: kLanes terms of dimensions, each a vector of kLanes columns.
    void read_keys(int first, size_t i, Floats (&terms)[kLanes]) const {
        repeat<kLanes>([&](int c) { terms[c] = read(first + c, i); });
        transpose(terms);
    }

    // As values: one term of columns, for kStep dimensions.
    void read_values(int first, size_t i, Floats (&terms)[kTermDepth]) const {
        repeat<kTermDepth>([&](int c) { terms[c] = read(first + c, i); });
        interleave(terms);
    }
};

// Where a dimension of the values lies among their terms.
inline unsigned place_of(unsigned i) {
    return kRoundsTerms ? i / kStep * kStep + i / 4 % 2 * kLanes + i % kStep / 8 * 4 + i % 4 : i;
}

}  // namespace
}  // namespace edgespec
