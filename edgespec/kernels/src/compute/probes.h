// Loops that do nothing but find the machine's limits, for benchmarks to compare the kernels with.
#pragma once

namespace edgespec {
namespace {

// Reads Streams parts of the memory side by side. Locality is that of __builtin_prefetch, or -1 for no prefetching.
template <int Streams, int Locality>
inline Words read_streams(const uint8_t* data, size_t size) {
    Words seen = {};
    const size_t part = size / Streams / 64 * 64;
    for (size_t at = 0; at < part; at += 64) {
        unroll<Streams>([&](auto stream) {
            const uint8_t* line = data + stream * part + at;
            if constexpr (Locality >= 0) prefetch<Locality>(line, 4096 / Streams);
            unroll<16 / kLanes>([&](auto i) { seen ^= load<Words>(line + 4 * kLanes * i); });
        });
    }
    return seen;
}

// No one way of reading is the fastest on every machine.
__attribute__((flatten)) void read_memory(const uint8_t* data, size_t size, int way) {
    Words seen = way == 0   ? read_streams<1, -1>(data, size)
                 : way == 1 ? read_streams<1, 2>(data, size)
                 : way == 2 ? read_streams<1, 0>(data, size)
                 : way == 3 ? read_streams<4, 2>(data, size)
                            : read_streams<16, 2>(data, size);
    asm volatile("" : : "m"(seen));
}

// Independent 4-bit dot products on data in the first-level cache, with no unpacking and no scales.
__attribute__((flatten)) int64_t multiply_add(int64_t rounds) {
    constexpr int chains = kUnsignedWeights ? 8 : 4;
    Words weights[chains] = {};
    Activation input = {};
    Dot<4, kGroups> dots[chains] = {};
    for (int64_t round = 0; round < rounds; round++) {
        asm volatile("" : "+m"(weights), "+m"(input));
        unroll<kGroups>(
            [&](auto g) { unroll<chains>([&](auto i) { dots[i].template add<g>(weights[i], input.values); }); });
    }
    Ints total = {};
    unroll<chains>([&](auto i) { total += dots[i].sum; });
    asm volatile("" : : "m"(total));
    return rounds * chains * kLanes * kBlock;
}

}  // namespace
}  // namespace edgespec
