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

// Rounds to the nearest whole number, and a tie to the even one.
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

// The functions whose names end in _all work in place, on several vectors whose steps they interleave.
#define FASTGAT_EACH(statement) unroll<kCount>([&](auto k) FASTGAT_LAMBDA { statement; })

template <class V, int kCount>
FASTGAT_INLINE void exp_all(V (&x)[kCount]) {
  if constexpr (!kIsDouble<V>) {
    Bits<V> is_large{};
    FASTGAT_EACH(is_large |= x[k] > 88.0f);
    if (__builtin_expect(any(is_large), 0)) {
      for (V& v : x)
        v = exp(smaller(splat<V>(88), v > 88.0f ? v - 1 : v)) *
            (v > 88.0f ? splat<V>(2.71828183f) : splat<V>(1));
      return;
    }
  }
  exp_each(x);
}

inline constexpr float kTaylor[] = {1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5, 1};

// exp(x) - 1 for x up to 88. With x = n log(2) + r, it is 2^n expm1(r) + (2^n - 1).
template <class V, int kCount>
FASTGAT_INLINE void bounded_expm1_all(V (&x)[kCount]) {
  const V whole = splat<V>(12583039.0f);  // as in `exp_each`
  V n[kCount], sum[kCount];
  FASTGAT_EACH(x[k] = larger(splat<V>(-80), x[k]); n[k] = fma(x[k], splat<V>(1.44269504f), whole));
  FASTGAT_EACH(x[k] = fma(whole - n[k], splat<V>(0.693147181f), x[k]); sum[k] = splat<V>(1. / 5040));

  unroll<6>([&](auto i) FASTGAT_LAMBDA { FASTGAT_EACH(sum[k] = fma(sum[k], x[k], splat<V>(kTaylor[i]))); });
  FASTGAT_EACH(n[k] = V(Vec<uint32_t, kLanes<V>>(n[k]) << 23); x[k] = fma(n[k], sum[k] * x[k], n[k] - 1));
}

template <class V, int kCount>
FASTGAT_INLINE void expm1_all(V (&x)[kCount]) {
  if constexpr (kIsDouble<V>) {
    for (V& v : x) v = each(v, [](double own) { return std::expm1(own); });
  } else {
    V given[kCount];
    FASTGAT_EACH(given[k] = x[k]);
    bounded_expm1_all(x);
    for (int k = 0; k < kCount; ++k) {
      if (any(given[k] > 88.0f))
        x[k] = given[k] > 88.0f ? each(given[k], [](float own) { return std::exp(own); }) : x[k];
    }
  }
}

template <class V, int kCount>
FASTGAT_INLINE void sigmoid_all(V (&x)[kCount]) {
  // Below -87 a quotient in float32 would be subnormal, which is slow.
  const V lowest = splat<V>(kIsDouble<V> ? -INFINITY : -87.0f);
  V grown[kCount];
  FASTGAT_EACH(grown[k] = -larger(lowest, x[k]));
  exp_each(grown);
  FASTGAT_EACH(x[k] = V(Bits<V>(1 / (1 + grown[k])) & ~(x[k] < lowest)));
}

template <class V, int kCount>
FASTGAT_INLINE void tanh_all(V (&x)[kCount]) {
  if constexpr (kIsDouble<V>) {
    for (V& v : x) v = each(v, [](double own) { return std::tanh(own); });
  } else {
    FASTGAT_EACH(x[k] = smaller(splat<V>(40), x[k] + x[k]));
    bounded_expm1_all(x);
    FASTGAT_EACH(x[k] /= x[k] + 2);
  }
}

template <class V, int kCount>
FASTGAT_INLINE void relu_all(V (&x)[kCount]) {
  FASTGAT_EACH(x[k] = larger(V{}, x[k]));
}
#undef FASTGAT_EACH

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
