// Elementwise kernels: dropout and ELU of features, and an adjacency's rows as bits.
#pragma once

#include "common/dropout.h"
#include "cpu/kernels.h"
#include "cpu/simd/vec/memory.h"

namespace fastgat::cpu::FASTGAT_ISA {

// Calls f(i, load) for the vector at each i from `begin` to `end`, and stores what it gives.
template <class V, class T, class F>
FASTGAT_INLINE void map_elements(T* out, int64_t begin, int64_t end, F f) {
  int64_t i = begin;
  for (; i + kLanes<V> <= end; i += kLanes<V>)
    store(out + i, f(i, [&](const T* from) FASTGAT_LAMBDA { return load<V>(from + i); }));
  if (i == end) return;
  const auto rest = [&](const T* from) FASTGAT_LAMBDA { return load_first<V>(from + i, end - i); };
  store_first(out + i, f(i, rest), end - i);
}

// ELU of x or, given d_out, its gradient.
inline void elu(const float* x, const float* d_out, float* result, int64_t count, float alpha) {
  using V = Wide<float>;
  if (d_out) {
    return map_elements<V>(result, 0, count, [=](int64_t, auto get) FASTGAT_LAMBDA {
      const V z = get(x), upstream = get(d_out);
      return z > 0 ? upstream : upstream * alpha * exp(smaller(V{}, z));
    });
  }
  map_elements<V>(result, 0, count, [=](int64_t, auto get) FASTGAT_LAMBDA {
    // Near zero, exp(z) - 1 would cancel. There its series is exact to an ulp.
    constexpr float kSeries[] = {1 / 5040.0f, 1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1};
    const V z = get(x);
    V series = splat<V>(1 / 40320.0f);
    unroll<7>([&](auto i) FASTGAT_LAMBDA { series = fma(series, z, splat<V>(kSeries[i])); });
    const V below = z > -0.6f ? series * z : exp(smaller(V{}, z)) - 1;
    return z > 0 ? z : below * alpha;
  });
}

// Dropout by the hash of each element's position. The range must not cross a multiple of 2^32.
inline void drop_elements(DType dtype, const void* x, void* out, int64_t begin, int64_t end,
                          const DropoutRule& rule) {
  with_dtype(dtype, [&](auto stored) {
    using T = decltype(stored);
    using V = Wide<Sum<T>>;
    using U = Vec<uint32_t, kLanes<V>>;
    const T* from = static_cast<const T*>(x);
    const U salt = dropout_salt(*rule.seed, 0, U{}), steps = lane_numbers<U>() * kGolden;
    const V scale = splat<V>(rule.scale);
    const uint32_t threshold = rule.threshold;
    map_elements<V>(static_cast<T*>(out), begin, end, [=](int64_t i, auto get) FASTGAT_LAMBDA {
      return get(from) * where_kept(dropout_hash(salt, steps + dropout_word(i)), threshold, scale);
    });
  });
}

template <class I, class Test>
FASTGAT_INLINE void pack_elements(const I* row, int64_t count, Test is_edge, uint32_t* bits) {
  // Eight bytes of 0 or 1, times this, have their bits in the top byte.
  constexpr uint64_t kGatherBits = 0x0102040810204080;
  const auto word = [&](const I* from, int64_t size) FASTGAT_LAMBDA {
    uint8_t flags[32] = {};
#pragma GCC unroll 1
    for (int64_t k = 0; k < size; ++k) flags[k] = is_edge(from[k]);
#ifdef __AVX2__
    return uint32_t(_mm256_movemask_epi8(_mm256_slli_epi16(load_bits<__m256i>(flags), 7)));
#endif
    uint32_t packed = 0;
    for (int k = 0; k < 32; k += 8)
      packed |= uint32_t((load_bits<uint64_t>(flags + k) * kGatherBits) >> 56) << k;
    return packed;
  };
  for (int64_t w = 0; w < count / 32; ++w) bits[w] = word(row + 32 * w, 32);
  if (count % 32) bits[count / 32] = word(row + count / 32 * 32, count % 32);
}

inline void pack_row(const void* row, int64_t element_size, int64_t count, const EdgeTest& test,
                     uint32_t* bits) {
  const auto pack = [&](auto zero) FASTGAT_LAMBDA {
    using I = decltype(zero);
    const I magnitude = test.magnitude, largest = test.largest, *elements = static_cast<const I*>(row);
    if (test.positive)
      return pack_elements(elements, count, [=](I x) { return (x > 0) & (x <= largest); }, bits);
    pack_elements(elements, count, [=](I x) { return (x & magnitude) != 0; }, bits);
  };
  switch (element_size) {
    case 1:
      return pack(int8_t{});
    case 2:
      return pack(int16_t{});
    case 4:
      return pack(int32_t{});
    default:
      return pack(int64_t{});
  }
}

inline int64_t count_bits(const uint32_t* bits, int64_t words) {
  int64_t count = words % 2 ? __builtin_popcount(bits[words - 1]) : 0;
  for (int64_t w = 0; w + 1 < words; w += 2) count += __builtin_popcountll(load_bits<uint64_t>(bits + w));
  return count;
}

}  // namespace fastgat::cpu::FASTGAT_ISA
