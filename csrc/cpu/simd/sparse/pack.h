// A pack is the edges of a row whose numbers share one vector, with a lane for each of their heads.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/simd/vec/memory.h"

namespace fastgat::cpu::FASTGAT_ISA {

// A pack has two edges under AVX-512, and else one.
constexpr int kPackEdges = FASTGAT_VECTOR_BYTES / kNarrowBytes;

template <class N>
using Joined = Vec<Element<N>, kLanes<N> * kPackEdges>;

// The lanes of `low`, then those of `high` if a pack has room.
template <class N>
FASTGAT_INLINE Joined<N> join(N low, [[maybe_unused]] N high) {
  if constexpr (kPackEdges == 1) {
    return low;
#ifdef __AVX512F__
  } else if constexpr (sizeof(N) == 32) {
    return Joined<N>(_mm512_insertf32x8(_mm512_castps256_ps512(__m256(low)), __m256(high), 1));
#endif
  } else {
    const N halves[] = {low, high};
    return load_bits<Joined<N>>(halves);
  }
}

template <class N>
FASTGAT_INLINE Joined<N> for_each_edge(N lanes) {
  return join(lanes, lanes);
}

// kEdges edges from `first` on, in the tile's row r. A last, odd edge fills both halves.
template <class S, int kEdges>
struct Pack {
  using N = Narrow<S>;
  using V = Wide<S>;
  static constexpr int kCount = kEdges;
  static constexpr bool kIsFull = kCount == kPackEdges;
  int64_t r, first;

  FASTGAT_INLINE Pack moved(int packs) const { return {r, first + packs * kCount}; }

  // f(e) of each edge.
  template <class F>
  FASTGAT_INLINE auto map(F f) const {
    if constexpr (kCount == 1) {
      return for_each_edge(f(first));
    } else {
      return join(f(first), f(first + 1));
    }
  }
  // Calls f(e, its part of v) on each edge.
  template <class F>
  FASTGAT_INLINE void each(V v, F f) const {
    unroll<kCount>([&](auto i) FASTGAT_LAMBDA { f(first + i, part<i>(v)); });
  }
  FASTGAT_INLINE V get(const N* array) const {
    return kIsFull ? load_bits<V>(array + first) : for_each_edge(array[first]);
  }
  FASTGAT_INLINE void set(N* array, V v) const {
    kIsFull ? store_bits(array + first, v) : store_bits(array + first, part<0>(v));
  }
  // sum = next, but for a lone edge only in its own half: the pack repeats it, and it must not count twice.
  FASTGAT_INLINE void advance(V& sum, V next) const {
    sum = kIsFull ? next : lane_numbers<V>() < S(kLanes<N>) ? next : sum;
  }
};

template <class P, class F>
FASTGAT_INLINE void for_edges(P pack, F f) {
  unroll<P::kCount>([&](auto i) FASTGAT_LAMBDA { f(pack.first + i); });
}

// Calls f(pack, how many such packs follow on from it) over the tile's row r, kGroup edges at a time.
template <class S, int kGroup, class F>
FASTGAT_INLINE void for_groups(const Tile& tile, int64_t r, F f) {
  static_assert(kGroup == kPackEdges || kGroup == 2);
  int64_t e = tile.begin(r);
  const int64_t end = tile.end(r);
  for (; e + kGroup <= end; e += kGroup) {
    f(Pack<S, kPackEdges>{r, e}, std::integral_constant<int, kGroup / kPackEdges>{});
  }
  if constexpr (kGroup > 1) {
    if (e < end) f(Pack<S, 1>{r, e}, std::integral_constant<int, 1>{});
  }
}

// Sums over each run of eight lanes: first those of a[0] to a[3], then those of b.
template <class V>
FASTGAT_INLINE V sum_eighths(const V* a, const V* b) {
  const auto pairs = [](V x, V y) FASTGAT_LAMBDA {  // within each 128 bits, where shuffles are cheap
    return shuffle<0, 2, 16, 18, 4, 6, 20, 22, 8, 10, 24, 26, 12, 14, 28, 30>(x, y) +
           shuffle<1, 3, 17, 19, 5, 7, 21, 23, 9, 11, 25, 27, 13, 15, 29, 31>(x, y);
  };
  const V x = pairs(pairs(a[0], a[1]), pairs(a[2], a[3])), y = pairs(pairs(b[0], b[1]), pairs(b[2], b[3]));
  return shuffle<0, 8, 1, 9, 2, 10, 3, 11, 16, 24, 17, 25, 18, 26, 19, 27>(x, y) +
         shuffle<4, 12, 5, 13, 6, 14, 7, 15, 20, 28, 21, 29, 22, 30, 23, 31>(x, y);
}

}  // namespace fastgat::cpu::FASTGAT_ISA
