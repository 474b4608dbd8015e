// Vector types and helpers for one instruction set, which defines EDGESPEC_LANES before including this.
//
//   Floats, Ints, Words   | lane 0 | lane 1 | ... | lane kLanes-1 |     32 bits each
//
// Four neighbouring lanes, from a multiple of four, are a quad.
//
// Everything that is compiled once per set has internal linkage and avoids the standard library's
// inline functions: the linker would keep one copy, possibly one that this CPU cannot run.
#pragma once

#include <utility>

#include "isa/isa.h"

// An inner loop. As a function of its own, with all else inlined, it gets every register.
#define EDGESPEC_LOOP __attribute__((flatten, noinline))

namespace edgespec {
namespace {

constexpr int kLanes = EDGESPEC_LANES, kQuads = kLanes / 4;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef float Quad __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

template <class T>
inline T load(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
inline void store(void* to, T value) {
    __builtin_memcpy(to, &value, sizeof value);
}

inline Floats splat(float value) { return value - Floats{}; }
inline Ints splat(int32_t value) { return value - Ints{}; }
inline Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Keeps the compiler from loading a value again for each of its uses.
inline Floats in_register(Floats value) {
#if defined(__x86_64__)
    asm("" : "+v"(value));
#endif
    return value;
}

// Locality is that of __builtin_prefetch. The address need not be valid.
template <int Locality>
inline void prefetch(const void* base, ptrdiff_t offset) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 0, Locality);
    asm volatile("");  // GCC drops calls to a function that does nothing but prefetch
}

template <class Body, int... I>
inline void unroll_each(Body& body, std::integer_sequence<int, I...>) {
    (body(std::integral_constant<int, I>()), ...);
}

// Calls body(0) ... body(N - 1) with constants, which can be arguments of templates.
template <int N, class Body>
inline void unroll(Body body) {
    unroll_each(body, std::make_integer_sequence<int, N>());
}

// The same with plain numbers, which compiles much faster. Arrays that they index still stay in registers.
template <int N, class Body>
inline void repeat(Body body) {
#pragma GCC unroll 32
    for (int i = 0; i < N; i++) body(i);
}

// Cuts `total` things into runs of Most and a rest, and calls body(first, count) with a constant count for each.
template <int Most, class Body>
inline void in_full_runs(int total, Body body) {
    int first = 0;
    for (; first + Most <= total; first += Most) body(first, std::integral_constant<int, Most>());
    unroll<Most - 1>([&](auto n) {
        if (total - first == n + 1) body(first, std::integral_constant<int, n + 1>());
    });
}

// Cuts `total` things into the fewest runs of up to Most, and calls body(first, count) with a constant count for each.
// The runs are as even as can be, because a short one makes poor use of what it loads.
template <int Most, class Body>
inline void in_even_runs(int total, Body body) {
    for (int first = 0, runs = (total + Most - 1) / Most; runs > 0; runs--) {
        const int rest = total - first, count = rest > (Most - 1) * runs ? Most : (rest + runs - 1) / runs;
        unroll<Most>([&](auto n) {
            if (count == n + 1) body(first, std::integral_constant<int, n + 1>());
        });
        first += count;
    }
}

}  // namespace
}  // namespace edgespec
