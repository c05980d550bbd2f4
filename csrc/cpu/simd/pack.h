// A pack is the edges of a row whose numbers share one vector. `HeadLanes` and `EdgeLanes` are the two ways
// to fill it: N is the type of a row's numbers, and V that of a pack's.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/simd/memory.h"

namespace fastgat::cpu::FASTGAT_ISA {

// With a lane for each head: two under AVX-512, and else one.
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

#ifdef __AVX512F__
template <class V, class Index>
FASTGAT_INLINE V permute(V v, Index from) {
  return _mm512_permutexvar_ps(__m512i(from), v);
}
#endif

// kEdges edges from `first` on, in the tile's row r. A last, odd edge fills both halves.
template <class S, int kEdges>
struct Pack {
  using N = Narrow<S>;
  using V = Wide<S>;
  static constexpr int kCount = kEdges;
  static constexpr bool kIsFull = kCount == kPackEdges;
  int64_t r, first;

  FASTGAT_INLINE Pack moved(int packs) const { return {r, first + packs * kCount}; }
  FASTGAT_INLINE bool has(int) const { return true; }
  FASTGAT_INLINE int64_t edge(int i) const { return first + i; }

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
  // Moves a running sum on to `next`, in which an odd edge would count twice.
  FASTGAT_INLINE void advance(V& sum, V next) const {
    sum = kIsFull ? next : lane_numbers<V>() < S(kLanes<N>) ? next : sum;
  }
};

template <class P, class F>
FASTGAT_INLINE void for_edges(P pack, F f) {
  unroll<P::kCount>([&](auto i) FASTGAT_LAMBDA { f(pack.edge(i)); });
}

template <class S>
struct HeadLanes {
  using N = Narrow<S>;
  using V = Wide<S>;
  static constexpr int kHeads = kLanes<N>;

  static FASTGAT_INLINE V spread(N row) { return for_each_edge(row); }
  static FASTGAT_INLINE N any(V v) { return part<0>(v); }
  static FASTGAT_INLINE N sum(V v) { return narrowed(v); }
  static FASTGAT_INLINE N max(V v) { return larger(part<0>(v), part<1>(v)); }

  // Calls f(pack, how many such packs follow on from it) over the tile's row r, kGroup edges at a time.
  template <int kGroup = kPackEdges, class F>
  static FASTGAT_INLINE void for_packs(const Tile& tile, int64_t r, F f) {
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
};

// A wider head's features cost so much more than its score that it gains nothing from `EdgeLanes`.
constexpr int64_t kMaxOneHeadWidth = 32;

// As `Pack`, for one head and a lane for each edge. Past the row's end, lanes repeat its last edge.
template <class S, bool kIsFull>
struct EdgePack {
  using V = Narrow<S>;
  static constexpr int kCount = kLanes<V>;
  int64_t r, first, last;

  FASTGAT_INLINE EdgePack moved(int) const { return *this; }
  FASTGAT_INLINE bool has(int i) const { return kIsFull || first + i <= last; }
  FASTGAT_INLINE int64_t edge(int i) const { return kIsFull ? first + i : std::min(first + i, last); }
  template <class F>
  FASTGAT_INLINE auto map(F f) const {
    Vec<decltype(f(first)), kCount> v{};
    unroll<kCount>([&](auto i) FASTGAT_LAMBDA { v[int(i)] = f(edge(i)); });
    return v;
  }
  FASTGAT_INLINE V get(const S* array) const {
    return own_lanes(load<V>(array + first), splat<V>(array[last]));
  }
  // It may write past the row, so rows are set in order.
  FASTGAT_INLINE void set(S* array, V v) const { store(array + first, v); }
  FASTGAT_INLINE void advance(V& sum, V next) const { sum = own_lanes(next, sum); }

 private:
  FASTGAT_INLINE V own_lanes(V own, V others) const {
    return kIsFull ? own : lane_numbers<V>() <= S(last - first) ? own : others;
  }
};

template <class S>
struct EdgeLanes {
  using N = S;
  using V = Narrow<S>;
  static constexpr int kHeads = 1;

  static FASTGAT_INLINE V spread(N row) { return splat<V>(row); }
  static FASTGAT_INLINE N any(V v) { return v[0]; }
  static FASTGAT_INLINE N sum(V v) {
    return fold(v, [](V a, V b) FASTGAT_LAMBDA { return a + b; });
  }
  static FASTGAT_INLINE N max(V v) {
    return fold(v, [](V a, V b) FASTGAT_LAMBDA { return larger(a, b); });
  }

  template <int = 0, class F>
  static FASTGAT_INLINE void for_packs(const Tile& tile, int64_t r, F f) {
    int64_t e = tile.begin(r);
    const int64_t last = tile.end(r) - 1;
    for (; e + kLanes<V> <= last; e += kLanes<V>)
      f(EdgePack<S, true>{r, e, last}, std::integral_constant<int, 1>{});
    if (e <= last) f(EdgePack<S, false>{r, e, last}, std::integral_constant<int, 1>{});
  }

 private:
  template <class F>
  static FASTGAT_INLINE N fold(V v, F f) {
    if constexpr (kLanes<V> == 8) {
      v = f(v, shuffle<4, 5, 6, 7, 0, 1, 2, 3>(v, v));
      v = f(v, shuffle<2, 3, 0, 1, 6, 7, 4, 5>(v, v));
      return f(v, shuffle<1, 0, 3, 2, 5, 4, 7, 6>(v, v))[0];
    } else {
      v = f(v, shuffle<2, 3, 0, 1>(v, v));
      return f(v, shuffle<1, 0, 3, 2>(v, v))[0];
    }
  }
};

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
