// The exponential that attention, the recurrent layers and the encoders share.
#pragma once

namespace edgespec {
namespace {

// e^x for x <= 0, to about 2 units in the last place; exactly 0 below e^-60, which keeps subnormals away.
inline Floats exp_negative(Floats x) {
    const Ints counts = ~(x < splat(-60.0f));
    x = Floats(Ints(x) & counts);
    const Floats shifted = fma(x, splat(1.44269504f), splat(12582912.0f));  // 1.5 * 2^23 rounds to an integer
    const Floats power = shifted - 12582912.0f;
    const Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
    Floats series = splat(1.0f / 720);
    constexpr float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    repeat<6>([&](int i) { series = fma(series, rest, splat(terms[i])); });
    return Floats(Ints(Words(series) + (Words(shifted) << 23)) & counts);
}

// The same to about one part in 200,000, for weights that are then rounded to far fewer bits.
inline Floats rough_exp_negative(Floats x) {
    const Floats shifted = fma(x, splat(1.44269504f), splat(12582912.0f));
    const Floats rest = fma(x, splat(1.44269504f), 12582912.0f - shifted);  // 2 to this power is wanted
    Floats series = splat(0.0095828535f);
    constexpr float terms[] = {0.055906428f, 0.24024099f, 0.69312419f, 1.0f};
    repeat<4>([&](int i) { series = fma(series, rest, splat(terms[i])); });
    return x < splat(-40.0f) ? Floats{} : Floats(Words(series) + (Words(shifted) << 23));
}

inline Floats soft_cap(Floats x, float cap) {
    const Words sign = Words(x) & 0x80000000;
    const Floats e = exp_negative(Floats(Words(x) ^ sign) * (-2.0f / cap));
    return Floats(Words((1.0f - e) / (1.0f + e) * cap) ^ sign);
}

}  // namespace
}  // namespace edgespec
