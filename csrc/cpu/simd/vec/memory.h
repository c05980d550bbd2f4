// Loads and stores at any alignment, widening the half types on the way in and rounding them on the way out.
#pragma once

#include "cpu/simd/vec/vec.h"

namespace fastgat::cpu::FASTGAT_ISA {

template <class V>
FASTGAT_INLINE V load_bits(const void* from) {
  typedef V Unaligned __attribute__((aligned(1), may_alias));
  return *static_cast<const Unaligned*>(from);
}

template <class V>
FASTGAT_INLINE void store_bits(void* to, V v) {
  typedef V Unaligned __attribute__((aligned(1), may_alias));
  *static_cast<Unaligned*>(to) = v;
}

template <int kCount>
FASTGAT_INLINE Vec<uint32_t, kCount> load_widened(const void* from) {
  using U = Vec<uint32_t, kCount>;
  // GCC splits the portable conversion into halves.
#ifdef __AVX512F__
  if constexpr (kCount == 16) return U(_mm512_cvtepu16_epi32(load_bits<__m256i>(from)));
#endif
#ifdef __AVX2__
  if constexpr (kCount == 8) return U(_mm256_cvtepu16_epi32(load_bits<__m128i>(from)));
#endif
  return __builtin_convertvector(load_bits<Vec<uint16_t, kCount>>(from), U);
}

template <class U>
FASTGAT_INLINE void store_narrowed(void* to, U bits) {
  store_bits(to, __builtin_convertvector(bits, Vec<uint16_t, kLanes<U>>));
}

template <class V>
FASTGAT_INLINE V load(const Element<V>* from) {
  return load_bits<V>(from);
}

template <class V>
FASTGAT_INLINE void store(Element<V>* to, V v) {
  store_bits(to, v);
}

template <class V>
FASTGAT_INLINE V load(const BFloat16* from) {
  return V(load_widened<kLanes<V>>(from) << 16);
}

template <class V>
FASTGAT_INLINE void store(BFloat16* to, V v) {
  using U = Vec<uint32_t, kLanes<V>>;
  const U to_even = (U(v) + 0x7FFF + ((U(v) >> 16) & 1)) >> 16;
  store_narrowed(to, v == v ? to_even : splat<U>(0x7FC0));
}

template <class V>
FASTGAT_INLINE V load(const Float16* from) {
#ifdef __AVX512F__
  if constexpr (kLanes<V> == 16) return _mm512_cvtph_ps(load_bits<__m256i>(from));
#endif
#ifdef __AVX2__
  if constexpr (kLanes<V> == 8) return _mm256_cvtph_ps(load_bits<__m128i>(from));
#endif
#ifdef __aarch64__
  if constexpr (kLanes<V> == 4) return vcvt_f32_f16(float16x4_t(load_bits<Vec<uint16_t, 4>>(from)));
#endif
  using U = Vec<uint32_t, kLanes<V>>;
  const U bits = load_widened<kLanes<V>>(from), magnitude = bits & 0x7FFF;
  // Moving the exponent's bias by 112 gives a normal number, and by 224 inf or NaN.
  const U normal = (magnitude << 13) + (magnitude >= 0x7C00 ? splat<U>(224 << 23) : splat<U>(112 << 23));
  const U subnormal = U(V(magnitude | U(splat<V>(0.5f))) - 0.5f);  // the ulp of 0.5 is float16's least
  return V((magnitude < 0x400 ? subnormal : normal) | ((bits & 0x8000) << 16));
}

template <class V>
FASTGAT_INLINE void store(Float16* to, V v) {
#ifdef __AVX512F__
  if constexpr (kLanes<V> == 16) return store_bits(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#endif
#ifdef __AVX2__
  if constexpr (kLanes<V> == 8) return store_bits(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#endif
#ifdef __aarch64__
  if constexpr (kLanes<V> == 4) return store_bits(to, Vec<uint16_t, 4>(vcvt_f16_f32(v)));
#endif
  using U = Vec<uint32_t, kLanes<V>>;
  const U magnitude = U(v) & 0x7FFFFFFF;
  const V size = V(magnitude);
  const U normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  const U subnormal = U(size + 0.5f) & 0x7FF;
  const U special = size == size ? splat<U>(0x7C00) : splat<U>(0x7E00);
  const U bits = size < 0x1p-14f ? subnormal : size < 65536.0f ? normal : special;
  store_narrowed(to, bits | ((U(v) >> 16) & 0x8000));
}

// With `streams`, this store goes past the caches if the type and the address allow.
template <class V, class T>
FASTGAT_INLINE void store(T* to, V v, [[maybe_unused]] bool streams) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<T, float>) {
    if (streams && uintptr_t(to) % sizeof(V) == 0) {
#ifdef __AVX512F__
      if constexpr (kLanes<V> == 16) return _mm512_stream_ps(to, v);
#endif
      if constexpr (kLanes<V> == 8) return _mm256_stream_ps(to, v);
    }
  }
#endif
  store(to, v);
}

// The first `count` lanes, and zeros after them.
template <class V, class T>
FASTGAT_INLINE V load_first(const T* from, int64_t count) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 8>> && std::is_same_v<T, float>) {
    return _mm256_maskload_ps(from, __m256i(lane_numbers<Vec<int32_t, 8>>() < int32_t(count)));
  }
#endif
  T lanes[kLanes<V>] = {};
  for (int i = 0; i < kLanes<V>; ++i) {
    if (i < count) lanes[i] = from[i];
  }
  return load<V>(lanes);
}

template <class V, class T>
FASTGAT_INLINE void store_first(T* to, V v, int64_t count) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 8>> && std::is_same_v<T, float>) {
    if (!__builtin_constant_p(count)) return _mm256_mask_storeu_ps(to, (1u << count) - 1, v);
  }
#endif
  T lanes[kLanes<V>];
  store(lanes, v);
  // In pieces of fixed size, since AVX2's masked stores are slow on AMD and a call of memcpy everywhere.
  int64_t done = 0;
  unroll<5>([&](auto step) FASTGAT_LAMBDA {
    constexpr int kPiece = kLanes<V> >> step;
    if constexpr (kPiece > 0) {
      if (count & kPiece) std::memcpy(to + done, lanes + done, kPiece * sizeof(T));
      done += count & kPiece;
    }
  });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
