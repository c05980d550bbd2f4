// Elementary functions on vectors, over their whole range. Float32 keeps a few units in the last place, and
// float64 asks the C library.
#pragma once

#include <limits>

#include "cpu/simd/vec/memory.h"

namespace fastgat::cpu::FASTGAT_ISA::functions {

template <class V>
constexpr bool kIsDouble = std::is_same_v<Element<V>, double>;
template <class V>
using Bits = decltype(V{} < V{});

template <class V, class F>
FASTGAT_INLINE V each(V x, F f) {
  for (int i = 0; i < kLanes<V>; ++i) x[i] = f(x[i]);
  return x;
}

// The coefficients start with the highest power's.
template <class V, class... Rest>
FASTGAT_INLINE V polynomial(V x, double first, Rest... rest) {
  V sum = splat<V>(first);
  ((sum = fma(sum, x, splat<V>(rest))), ...);
  return sum;
}

template <class V>
FASTGAT_INLINE V abs(V x) {
  return V(Bits<V>(x) & ~Bits<V>(splat<V>(-0.0)));
}

template <class V>
FASTGAT_INLINE V with_sign(V size, V of) {
  return V(Bits<V>(size) | (Bits<V>(of) & Bits<V>(splat<V>(-0.0))));
}

template <class V>
FASTGAT_INLINE V sqrt(V x) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_maskz_sqrt_ps(0xFFFF, x);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_sqrt_ps(x);
#endif
#ifdef __aarch64__
  if constexpr (std::is_same_v<V, Vec<float, 4>>) return vsqrtq_f32(x);
#endif
  return each(x, [](auto v) { return std::sqrt(v); });
}

// To the nearest whole number, and to the even one of two.
template <class V>
FASTGAT_INLINE V round(V x) {
  const V whole = splat<V>(1 / std::numeric_limits<Element<V>>::epsilon()), size = abs(x);
  return size < whole ? with_sign((size + whole) - whole, x) : x;
}

template <class V>
FASTGAT_INLINE V floor(V x) {
  const V near = round(x);
  return near > x ? near - 1 : near;
}

template <class V>
FASTGAT_INLINE V exp(V x) {
  if constexpr (kIsDouble<V>) {
    return FASTGAT_ISA::exp(x);
  } else {
    if (!any(x > 88.0f)) return FASTGAT_ISA::exp(x);
    const V less = FASTGAT_ISA::exp(smaller(splat<V>(88), x > 88.0f ? x - 1 : x));
    return x > 88.0f ? less * 2.71828183f : less;
  }
}

template <class V>
FASTGAT_INLINE V expm1(V x) {
  if constexpr (kIsDouble<V>) {
    return each(x, [](double v) { return std::expm1(v); });
  } else {
    const V tail = polynomial(x, 1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5);
    return abs(x) < 0.5f ? fma(x * x, tail, x) : exp(x) - 1;
  }
}

template <class V>
FASTGAT_INLINE V sigmoid(V x) {
  if constexpr (kIsDouble<V>) {
    return 1 / (1 + exp(-x));
  } else {
    // Below -87 the quotient would be subnormal, which is slow.
    return x < -87.0f ? V{} : 1 / (1 + FASTGAT_ISA::exp(smaller(splat<V>(87), -x)));
  }
}

template <class V>
FASTGAT_INLINE V tanh(V x) {
  if constexpr (kIsDouble<V>) {
    return each(x, [](double v) { return std::tanh(v); });
  } else {
    const V grown = expm1(smaller(splat<V>(40), 2 * abs(x)));
    return with_sign(grown / (grown + 2), x);
  }
}

template <class V>
FASTGAT_INLINE V log(V x) {
  const auto exact = [](auto v) { return std::log(v); };
  if constexpr (kIsDouble<V>) {
    return each(x, exact);
  } else {
    // x = 2^n * m with m within a factor of sqrt(2) of 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
    using Limits = std::numeric_limits<float>;
    const Bits<V> is_normal = (x >= Limits::min()) & (x <= Limits::max());
    const Bits<V> bits = Bits<V>(is_normal ? x : splat<V>(1)), n = (bits - 0x3F3504F3) >> 23;
    const V m = V(bits - n * (1 << 23)), s = (m - 1) / (m + 1), square = s * s;
    const V rest = fma(s * square, polynomial(square, 2. / 9, 2. / 7, 2. / 5, 2. / 3), s + s);
    const V normal = fma(__builtin_convertvector(n, V), splat<V>(0.693147181f), rest);
    return any(~is_normal) ? (is_normal ? normal : each(x, exact)) : normal;
  }
}

template <class V>
FASTGAT_INLINE V log1p(V x) {
  if constexpr (kIsDouble<V>) {
    return each(x, [](double v) { return std::log1p(v); });
  } else {
    // The quotient undoes the rounding of 1 + x.
    const V sum = 1 + x, kept = sum - 1;
    return kept == 0 ? x : log(sum) * (kept == x ? splat<V>(1) : x / kept);
  }
}

template <class V>
FASTGAT_INLINE V erf(V x) {
  if constexpr (kIsDouble<V>) {
    return each(x, [](double v) { return std::erf(v); });
  } else {
    // Taylor's series near 0, and formula 7.1.26 of Abramowitz and Stegun beyond.
    const V size = abs(x), square = x * x, t = 1 / fma(size, splat<V>(0.3275911f), splat<V>(1));
    const V series = polynomial(square, 1. / 685440, -1. / 75600, 1. / 9360, -1. / 1320, 1. / 216, -1. / 42,
                                0.1, -1. / 3, 1.);
    const V tail = polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592) * t;
    return size < 0.875f ? x * 1.12837917f * series : with_sign(1 - tail * FASTGAT_ISA::exp(-square), x);
  }
}

// The sine, or with one quarter turn the cosine.
template <int kQuarters, class V>
FASTGAT_INLINE V sine(V x) {
  const auto exact = [](auto v) { return kQuarters ? std::cos(v) : std::sin(v); };
  if constexpr (kIsDouble<V>) {
    return each(x, exact);
  } else {
    // Pi / 2 in three parts, of which the first two have exact products with n.
    const Bits<V> is_near = abs(x) < 4096.0f;
    const V n = round((is_near ? x : V{}) * 0.636619772f);
    const V r = ((x - n * 1.5703125f) - n * 4.837512969970703e-4f) - n * 7.549789954891882e-8f, s = r * r;
    const Bits<V> quarter = __builtin_convertvector(n, Bits<V>) + kQuarters;
    const V odd = fma(r * s, polynomial(s, 1. / 362880, -1. / 5040, 1. / 120, -1. / 6), r);
    const V even = polynomial(s, -1. / 3628800, 1. / 40320, -1. / 720, 1. / 24, -0.5, 1.);
    const V size = (quarter & 1) != 0 ? even : odd, near = (quarter & 2) != 0 ? -size : size;
    return any(~is_near) ? (is_near ? near : each(x, exact)) : near;
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA::functions
