// Vectors on the GCC and Clang extensions. All of cpu/simd is compiled once for each FASTGAT_ISA.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "common/problem.h"

#ifdef __SANITIZE_ADDRESS__
#define FASTGAT_LAMBDA
#else
#define FASTGAT_LAMBDA __attribute__((always_inline))
#endif

namespace fastgat::cpu::FASTGAT_ISA {

template <class T, int kCount>
struct VecType {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <class T, int kCount>
using Vec = typename VecType<T, kCount>::type;

template <class V>
using Element = std::decay_t<decltype(V{}[0])>;
template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Element<V>);

// Heads lie in the lanes of a Narrow vector. Features use Wide ones where a head has room for them.
// Narrow stays at 256 bits under AVX-512, because few models have more than 8 heads.
constexpr int kNarrowBytes = FASTGAT_VECTOR_BYTES < 32 ? FASTGAT_VECTOR_BYTES : 32;
template <class S>
using Narrow = Vec<S, kNarrowBytes / sizeof(S)>;
template <class S>
using Wide = Vec<S, FASTGAT_VECTOR_BYTES / sizeof(S)>;

// Marks a condition that most calls lack, so that a loop over edges runs through without a jump.
template <class T>
FASTGAT_INLINE bool seldom(const T& condition) {
  return __builtin_expect(bool(condition), false);
}

template <class To, class From>
FASTGAT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
FASTGAT_INLINE V splat(Element<V> x) {
  return x - V{};  // unlike a sum, this keeps -0 and folds away
}

// Calls f with each of 0 to kCount - 1 as a constant, so that arrays indexed by it stay in registers.
template <class F, int... kIndex>
FASTGAT_INLINE void unroll(F&& f, std::integer_sequence<int, kIndex...>) {
  (f(std::integral_constant<int, kIndex>{}), ...);
}
template <int kCount, class F>
FASTGAT_INLINE void unroll(F&& f) {
  unroll(f, std::make_integer_sequence<int, kCount>{});
}

// 0, 1, 2, ...
template <class V>
FASTGAT_INLINE V lane_numbers() {
  V v{};
  unroll<kLanes<V>>([&](auto i) FASTGAT_LAMBDA { v[int(i)] = i; });
  return v;
}

// Products are fused only here (the build turns contraction off): backward must recompute the very scores
// that forward saw, or a large score's rounding error would land in an exponent.
template <class V>
FASTGAT_INLINE V fma(V a, V b, V c) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_fmadd_ps(a, b, c);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_fmadd_ps(a, b, c);
#endif
#ifdef __aarch64__
  if constexpr (std::is_same_v<V, Vec<float, 4>>) return vfmaq_f32(c, a, b);
  if constexpr (std::is_same_v<V, Vec<double, 2>>) return vfmaq_f64(c, a, b);
#endif
  return a * b + c;
}

// The larger of the two, or b if either is NaN, as x86's instruction has it.
template <class V>
FASTGAT_INLINE V larger(V a, V b) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_max_ps(a, b);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

template <class V>
FASTGAT_INLINE V smaller(V a, V b) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_maskz_min_ps(0xFFFF, a, b);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}

template <class V>
FASTGAT_INLINE V magnitude(V x) {
  return larger(-x, x);
}

// a / b, or 0 where b is 0.
template <class V>
FASTGAT_INLINE V ratio(V a, V b) {
  return b == 0 ? V{} : a / b;
}

// Whether a comparison holds in any lane.
template <class Mask>
FASTGAT_INLINE bool any(Mask mask) {
#ifdef __AVX2__
  if constexpr (sizeof mask == 32) return _mm256_movemask_ps(__m256(mask));
#endif
#ifdef __aarch64__
  if constexpr (sizeof mask == 16) return vmaxvq_u32(uint32x4_t(mask));
#endif
  bool found = false;
  unroll<kLanes<Mask>>([&](auto i) FASTGAT_LAMBDA { found |= mask[int(i)] != 0; });
  return found;
}

// sum + x in the lanes where a > b, and sum in the others.
template <class V>
FASTGAT_INLINE V add_where_greater(V a, V b, V sum, V x) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) {
    return _mm512_mask_add_ps(sum, _mm512_cmp_ps_mask(b, a, _CMP_LT_OQ), sum, x);
  }
#endif
  return sum + V((a > b) & decltype(a > b)(x));
}

// `value` in the lanes whose hash keeps them, and 0 in the others.
template <class V, class U>
FASTGAT_INLINE V where_kept(U hash, uint32_t threshold, V value) {
  return V(__builtin_convertvector(hash >= threshold, decltype(value < value)) &
           decltype(value < value)(value));
}

// exp(x) in place, for x <= 88: exactly 1 at 0, exactly 0 below -88, and NaN for NaN. Each step waits for the
// one before, so several vectors take their steps in turns.
template <class V, int kCount>
FASTGAT_INLINE void exp_each(V (&x)[kCount]) {
  if constexpr (std::is_same_v<Element<V>, double>) {
    for (V& v : x) {
      for (int i = 0; i < kLanes<V>; ++i) v[i] = std::exp(v[i]);
    }
  } else {
    // 2^n * 2^f with |f| <= 1/2. Adding 1.5 * 2^23 + 127 rounds to n and leaves its exponent in the low bits.
    const V lowest = splat<V>(-88.0f), log2e = splat<V>(1.44269504f), round = splat<V>(12583039.0f);
    constexpr float kMinimax[] = {0.00132647273f, 0.00967151277f, 0.0555073374f,
                                  0.240222421f,   0.693146978f,   1};  // relative error 1e-7
    const auto each = [&](auto f) FASTGAT_LAMBDA { unroll<kCount>(f); };
    V n[kCount], f[kCount];
    each([&](auto k) FASTGAT_LAMBDA { x[k] = larger(lowest, x[k]), n[k] = fma(x[k], log2e, round); });
    each([&](auto k) FASTGAT_LAMBDA { f[k] = fma(x[k], log2e, round - n[k]), x[k] = splat<V>(kMinimax[0]); });
    unroll<5>([&](auto i) FASTGAT_LAMBDA {
      each([&](auto k) FASTGAT_LAMBDA { x[k] = fma(x[k], f[k], splat<V>(kMinimax[i + 1])); });
    });
    each([&](auto k) FASTGAT_LAMBDA { x[k] *= bit_cast<V>(bit_cast<Vec<uint32_t, kLanes<V>>>(n[k]) << 23); });
  }
}

template <class V>
FASTGAT_INLINE V exp(V x) {
  V one[] = {x};
  exp_each(one);
  return one[0];
}

// Lanes kIndex... of a followed by b.
template <int... kIndex, class V>
FASTGAT_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kIndex...});
#endif
}

// Lane i of the result is lane (i / kDivisor % kModulus) ^ kFlip of v.
template <int kDivisor, int kModulus, int kFlip, class V, int... kIndex>
FASTGAT_INLINE V rearranged(V v, std::integer_sequence<int, kIndex...>) {
  return shuffle<((kIndex / kDivisor % kModulus) ^ kFlip)...>(v, v);
}
template <int kDivisor, int kModulus, int kFlip = 0, class V>
FASTGAT_INLINE V rearranged(V v) {
  return rearranged<kDivisor, kModulus, kFlip>(v, std::make_integer_sequence<int, kLanes<V>>{});
}

// Lane i of the result is lane from[i] of v, which may have fewer lanes.
template <class V, class Index>
FASTGAT_INLINE Vec<Element<V>, kLanes<Index>> permute(V v, Index from) {
#ifdef __AVX512F__
  if constexpr (sizeof v == 64) return _mm512_permutexvar_ps(__m512i(from), v);
  if constexpr (sizeof v < sizeof from)
    return _mm512_permutexvar_ps(__m512i(from), _mm512_castps256_ps512(v));
#endif
#ifdef __AVX2__
  if constexpr (sizeof from == 32) return _mm256_permutevar8x32_ps(v, __m256i(from));
#endif
#ifdef __aarch64__
  // The table look-up moves bytes, and lane i has the bytes 4i to 4i + 3.
  if constexpr (std::is_same_v<V, Vec<float, 4>> && kLanes<Index> == 4)
    return V(vqtbl1q_u8(uint8x16_t(v), uint8x16_t(from * 0x04040404 + 0x03020100)));
#endif
  Vec<Element<V>, kLanes<Index>> result{};
  unroll<kLanes<Index>>([&](auto i) FASTGAT_LAMBDA { result[int(i)] = v[from[int(i)]]; });
  return result;
}

// Lane i of the result is the sum of all lanes of v[i].
template <class V>
FASTGAT_INLINE V sum_each(const V* v) {
  const auto pairs = [](V a, V b) FASTGAT_LAMBDA {
    if constexpr (kLanes<V> == 8) {  // within each 128-bit half, where shuffles are cheap
      return shuffle<0, 2, 8, 10, 4, 6, 12, 14>(a, b) + shuffle<1, 3, 9, 11, 5, 7, 13, 15>(a, b);
    } else if constexpr (kLanes<V> == 4) {
      return shuffle<0, 2, 4, 6>(a, b) + shuffle<1, 3, 5, 7>(a, b);
    } else {
      return shuffle<0, 2>(a, b) + shuffle<1, 3>(a, b);
    }
  };
  if constexpr (kLanes<V> == 2) {
    return pairs(v[0], v[1]);
  } else if constexpr (kLanes<V> == 4) {
    return pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
  } else {
    const V a = pairs(pairs(v[0], v[1]), pairs(v[2], v[3])), b = pairs(pairs(v[4], v[5]), pairs(v[6], v[7]));
    return shuffle<0, 1, 2, 3, 12, 13, 14, 15>(a, b) + shuffle<4, 5, 6, 7, 8, 9, 10, 11>(a, b);
  }
}

// The first or the last Narrow vector in a Wide one.
template <int kPart, class V>
FASTGAT_INLINE Narrow<Element<V>> part(V v) {
#ifdef __AVX512F__
  return Narrow<Element<V>>(_mm512_extractf32x8_ps(__m512(v), kPart));
#else
  return v;
#endif
}

// A Narrow vector with the same sum over its lanes.
template <class V>
FASTGAT_INLINE Narrow<Element<V>> narrowed(V v) {
  if constexpr (sizeof(V) == kNarrowBytes) {
    return v;
  } else {
    return part<0>(v) + part<1>(v);
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA
