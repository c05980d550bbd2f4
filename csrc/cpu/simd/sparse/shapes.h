// How the features of one vector of heads are cut into SIMD vectors.
#pragma once

#include "cpu/simd/sparse/pack.h"

namespace fastgat::cpu::FASTGAT_ISA {

// A vector's place among the features.
struct Place {
  int64_t head, column;
  int64_t index;   // counts the vectors
  int64_t offset;  // the column, less a multiple of a cache line. It is a constant wherever that is known
};

// The base of the shapes in which each vector of features belongs to one head.
template <class Vector>
struct WholeHeads {
  using V = Vector;
  using S = Element<V>;

  // A number for each head of a pack's edges. They are broadcast from memory, which spares the shuffle units.
  struct Factors {
    Wide<S> lanes;

    FASTGAT_INLINE void operator=(Wide<S> v) {
      lanes = v;
      asm("" : "+m"(lanes));
    }
    FASTGAT_INLINE V operator()(int edge, int64_t head) const {
      return splat<V>(reinterpret_cast<const S*>(&lanes)[edge * kLanes<Narrow<S>> + head]);
    }
  };
  // One edge's dot products, still spread over lanes.
  struct Dots {
    Narrow<S> heads[kLanes<Narrow<S>>];

    FASTGAT_INLINE void set(int64_t head, V dot) { heads[head] = narrowed(dot); }
    // The dot products of a pack's edges, summed into one vector.
    static FASTGAT_INLINE Wide<S> sum(const Dots* edges, int count) {
      const Narrow<S>*first = edges[0].heads, *last = edges[count - 1].heads;
      if constexpr (kLanes<Wide<S>> == 16) {
        Wide<S> a[4], b[4];
        unroll<4>([&](auto i) FASTGAT_LAMBDA {
          a[i] = join(first[2 * i], first[2 * i + 1]), b[i] = join(last[2 * i], last[2 * i + 1]);
        });
        return sum_eighths(a, b);
      } else {
        return join(sum_each(first), sum_each(last));
      }
    }
  };
};

// A shape known at compile time and small enough for a row's sums to stay in registers.
template <class V, int kHeads, int kWidth>
struct FixedShape : WholeHeads<V> {
  static constexpr int kPerHead = kWidth / kLanes<V>, kRegisters = kHeads * kPerHead;
  static constexpr int kGroup = kPackEdges;
  static constexpr int64_t heads = kHeads, width = kWidth;

  template <class F>
  static FASTGAT_INLINE void for_heads(F f) {
    unroll<kHeads>(f);
  }
  // Calls f(place, whether it overlaps the vector before).
  template <class F>
  static FASTGAT_INLINE void for_vectors(int64_t head, F f) {
    unroll<kPerHead>([&](auto v) FASTGAT_LAMBDA {
      const int64_t column = head * kWidth + v * kLanes<V>;
      f(Place{head, column, head * kPerHead + v, kWidth % 32 ? column : v * kLanes<V>}, std::false_type{});
    });
  }
  static FASTGAT_INLINE V fresh_lanes(V, V all) { return all; }
};

// 8 heads of 32 in vectors of 16 lanes. Their sums take half of the registers, so dots are halved early.
template <class V>
struct WideHeads : FixedShape<V, 8, 32> {
  struct Dots {
    V pairs[4];

    FASTGAT_INLINE void set(int64_t head, V dot) {
      V& pair = pairs[head / 2];
      pair = head % 2 == 0
                 ? dot
                 : shuffle<0, 1, 2, 3, 4, 5, 6, 7, 24, 25, 26, 27, 28, 29, 30, 31>(pair, dot) +
                       shuffle<8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23>(pair, dot);
    }
    static FASTGAT_INLINE V sum(const Dots* edges, int count) {
      return sum_eighths(edges[0].pairs, edges[count - 1].pairs);
    }
  };
};

// 8 heads of 8 in vectors of 16 lanes. It is walked as 4 heads of 16, and tells the halves apart itself.
template <class V>
struct PairedHeads : FixedShape<V, 4, 16> {
  static constexpr int64_t heads = 8, width = 8;

  struct Factors {
    V lanes;

    FASTGAT_INLINE void operator=(V v) { lanes = v; }
    FASTGAT_INLINE V operator()(int edge, int64_t pair) const {
      return permute(lanes, lane_numbers<Vec<int32_t, 16>>() / 8 + int32_t(8 * edge + 2 * pair));
    }
  };
  struct Dots {
    V pairs[4];

    FASTGAT_INLINE void set(int64_t pair, V dot) { pairs[pair] = dot; }
    static FASTGAT_INLINE V sum(const Dots* edges, int count) {
      return sum_eighths(edges[0].pairs, edges[count - 1].pairs);
    }
  };
};

// A full vector of heads of 8.
template <class S>
using Eights =
    std::conditional_t<(kPackEdges > 1), PairedHeads<Wide<S>>, FixedShape<Narrow<S>, kLanes<Narrow<S>>, 8>>;

// Any heads, with D = kWidth or, if that is 0, any D of at least one vector. Sums stay in the first-level
// cache, and a group of edges shares each load and store of them.
template <class V, int kWidth = 0, int kGroupEdges = 2>
struct AnyShape : WholeHeads<V> {
  static constexpr int kRegisters = 0, kGroup = kGroupEdges;
  int64_t heads, width;

  FASTGAT_INLINE AnyShape(int64_t heads, int64_t width) : heads(heads), width(width) {}

  template <class F>
  FASTGAT_INLINE void for_heads(F f) const {
#pragma GCC unroll 1
    for (int64_t head = 0; head < heads; ++head) f(head);
  }
  // Where D is no multiple of the lanes, a last vector ends with the head and overlaps the one before.
  template <class F>
  FASTGAT_INLINE void for_vectors(int64_t head, F f) const {
    if constexpr (kWidth > 0) {
      FixedShape<V, 1, kWidth>::for_vectors(head, f);
    } else {
      const int64_t whole = uint64_t(width) / kLanes<V>, has_tail = width % kLanes<V> != 0;
      const int64_t column = head * width, index = head * (whole + has_tail);
#pragma GCC unroll 1
      for (int64_t v = 0; v < whole; ++v)
        f(Place{head, column + v * kLanes<V>, index + v, 0}, std::false_type{});
      if (has_tail) f(Place{head, column + width - kLanes<V>, index + whole, 0}, std::true_type{});
    }
  }
  // `all` in the lanes that only the last vector covers, and `old` in the overlap.
  FASTGAT_INLINE V fresh_lanes(V old, V all) const {
    return lane_numbers<V>() >= Element<V>(kLanes<V> - uint64_t(width) % kLanes<V>) ? all : old;
  }
};

// How much code an operation is worth: each shape adds to the build's time.
enum class Tuning { kNone, kWide, kFixed };

// Calls f with the best shape that `kTuning` allows.
template <class S, Tuning kTuning, class F>
FASTGAT_INLINE void with_shape(int64_t heads, int64_t width, F f) {
  if constexpr (std::is_same_v<S, double> || kTuning == Tuning::kNone) {
    f(AnyShape<Narrow<S>, 0, kPackEdges>{heads, width});
  } else {
    constexpr int kBlock = kLanes<Narrow<S>>;
    constexpr bool kHasWide = sizeof(Wide<S>) > kNarrowBytes;
    if constexpr (kTuning == Tuning::kFixed) {
      if (heads == kBlock && width == 8) return f(Eights<S>{});
      if constexpr (kBlock == 8) {
        if (heads == 4 && width == 16) return f(FixedShape<Wide<S>, 4, 16>{});
      }
      if constexpr (kHasWide) {
        if (heads == kBlock && width == 32) return f(WideHeads<Wide<S>>{});
      } else if constexpr (kBlock == 8) {
        if (width == 32) return f(AnyShape<Wide<S>, 32>{heads, width});
      }
    }
    if constexpr (kHasWide) {
      if (width >= kLanes<Wide<S>>) return f(AnyShape<Wide<S>>{heads, width});
    }
    f(AnyShape<Narrow<S>>{heads, width});
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA
