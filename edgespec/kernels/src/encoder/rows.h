// The small operations between an encoder's products, each on one row.
#pragma once

#include "compute/exponential.h"
#include "encoder/terms.h"

namespace edgespec {
namespace {

inline Floats read_row(const float* row, int64_t i, int64_t columns) {
    return read_floats<Type::F32>(reinterpret_cast<const uint8_t*>(row), i, columns);
}

// Writes result(read) for each vector of a row, where read(an input) gives that input's vector.
template <class Result>
inline void write_row(void* out, int64_t columns, Result result) {
    uint8_t* to = static_cast<uint8_t*>(out);
    int64_t i = 0;
    for (; i + kLanes <= columns; i += kLanes) {
        const auto vector = result([i](const float* row) { return load<Floats>(row + i); });
        store(to, vector), to += sizeof vector;
    }
    if (i == columns) return;
    const auto vector = result([=](const float* row) { return read_row(row, i, columns); });
    __builtin_memcpy(to, &vector, (columns - i) * sizeof vector / kLanes);
}

// The sum of term(x) over a row.
template <class Term>
inline float sum_over(const float* row, int64_t columns, Term term) {
    Floats sums[4] = {};
    int64_t i = 0;
    for (; i + 4 * kLanes <= columns; i += 4 * kLanes)
        repeat<4>([&](int v) { sums[v] += term(load<Floats>(row + i + v * kLanes)); });
    for (; i + kLanes <= columns; i += kLanes) sums[0] += term(load<Floats>(row + i));
    const Floats quads = sum_quads(sums);
    Quad quad = {};
    repeat<kQuads>([&](int k) { quad += load<Quad>(reinterpret_cast<const float*>(&quads) + 4 * k); });
    float sum = (quad[0] + quad[1]) + (quad[2] + quad[3]);
    for (; i < columns; i++) sum += term(row[i]);
    return sum;
}

EDGESPEC_LOOP void add_row(const float* input, const float* other, void* out, int64_t columns, float) {
    write_row(out, columns, [=](auto read) { return read(input) + read(other); });
}

EDGESPEC_LOOP void multiply_row(const float* input, const float* other, void* out, int64_t columns, float) {
    write_row(out, columns, [=](auto read) { return read(input) * read(other); });
}

EDGESPEC_LOOP void norm_row(const float* input, const float*, void* out, int64_t columns, float epsilon) {
    const float mean = sum_over(input, columns, [](auto x) { return x; }) / columns;
    const float variance = sum_over(input, columns, [=](auto x) { return (x - mean) * (x - mean); }) / columns;
    const float factor = 1 / __builtin_sqrtf(variance + epsilon);
    write_row(out, columns, [=](auto read) { return (read(input) - mean) * factor; });
}

EDGESPEC_LOOP void halve_row(const float* input, const float*, void* out, int64_t columns, float) {
    write_row(out, columns, [=](auto read) { return to_halves(read(input)); });
}

// x times the logistic function of y, which has its sign.
inline Floats gated(Floats x, Floats y) {
    const Floats e = rough_exp_negative(-magnitude(y));
    return (x < 0 ? x * e : x) / (1.0f + e);
}

// The usual approximation, since 1 + tanh(u) is twice the logistic function of 2u.
inline Floats gelu(Floats x) { return gated(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f))); }

inline Floats gelu_quick(Floats x) { return gated(x, x * 1.702f); }

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun.
inline Floats gelu_erf(Floats x) {
    const Floats t = 1 / fma(magnitude(x), splat(0.2316419f), splat(1.0f));
    Floats series = splat(1.330274429f);
    constexpr float terms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    repeat<4>([&](int i) { series = fma(series, t, splat(terms[i])); });
    const Floats tail = series * t * 0.398942280f * exp_negative(x * x * -0.5f);
    return x * (x < 0 ? tail : 1.0f - tail);
}

template <Floats Activate(Floats)>
EDGESPEC_LOOP void activate_row(const float* input, const float* other, void* out, int64_t columns, float) {
    if (other)
        write_row(out, columns, [=](auto read) { return Activate(read(input)) * read(other); });
    else
        write_row(out, columns, [=](auto read) { return Activate(read(input)); });
}

}  // namespace
}  // namespace edgespec
