// A step is the edges of one row that share a vector. Each takes kPitch lanes, at least one for each head, so
// the fewer heads there are, the more edges a step has.
#pragma once

#include <array>

#include "cpu/simd/sparse/pack.h"

namespace fastgat::cpu::FASTGAT_ISA::additive {

using N = Narrow<float>;
using V = Wide<float>;

template <int kPitch>
constexpr int kStepEdges = kLanes<V> / kPitch;
// Whether a neighbour's numbers go straight into a vector, and not through a copy for the whole tile.
template <int kPitch>
constexpr bool kIsDirect = kPitch == kLanes<N>;

// The edges from e on, of which `left` are in the row.
template <int kPitch, bool kIsFull>
struct Step {
  int64_t e, left;

  FASTGAT_INLINE V own_lanes(V own, V others) const {
    if constexpr (kIsFull) return own;
    return lane_numbers<Vec<int32_t, kLanes<V>>>() / kPitch < int32_t(left) ? own : others;
  }
  FASTGAT_INLINE Step moved(int steps) const {
    return {e + steps * kStepEdges<kPitch>, left - steps * kStepEdges<kPitch>};
  }
  // The step's edge i, or past the row's end its last edge.
  FASTGAT_INLINE int64_t edge(int i) const { return e + (kIsFull ? i : std::min<int64_t>(i, left - 1)); }
};

// Calls f(step, how many steps follow on from it) over the edges from e to `end`, up to kSteps at a time.
template <int kPitch, int kSteps, class F>
FASTGAT_INLINE void for_steps(int64_t e, int64_t end, F f) {
  for (; e <= end - kSteps * kStepEdges<kPitch>; e += kSteps * kStepEdges<kPitch>)
    f(Step<kPitch, true>{e, 0}, std::integral_constant<int, kSteps>{});
  constexpr int kLastSteps = kStepEdges<kPitch> > 1 ? kSteps : kSteps - 1;
  if constexpr (kLastSteps > 0) {
    if (e < end) f(Step<kPitch, false>{e, end - e}, std::integral_constant<int, kLastSteps>{});
  }
}

// Calls take(step, fields, exp(exponent(step, fields))) with the neighbours' fields of each step.
template <int kPitch, int kMostSteps, class Neighbors, class Exponent, class Take>
FASTGAT_INLINE void for_exponentials(int64_t begin, int64_t end, Neighbors neighbors, Exponent exponent,
                                     Take take) {
  for_steps<kPitch, kMostSteps>(begin, end, [&](auto step, auto steps) FASTGAT_LAMBDA {
    constexpr int kSteps = steps;
    decltype(neighbors(step)) fields[kSteps];
    V x[kSteps];
    unroll<kSteps>([&](auto i) FASTGAT_LAMBDA {
      fields[i] = neighbors(step.moved(i)), x[i] = exponent(step.moved(i), fields[i]);
    });
    exp_each(x);
    unroll<kSteps>([&](auto i) FASTGAT_LAMBDA { take(step.moved(i), fields[i], x[i]); });
  });
}

// A function from a step to its neighbours' kCount fields, which lie at `address(node)` for `get` to load.
template <int kPitch, int kCount, class Address, class Get>
FASTGAT_INLINE auto neighbors(const Tile& tile, const Scratch& scratch, Address address, Get get) {
  const int32_t* neighbor = tile.neighbor;
  if constexpr (kIsDirect<kPitch>) {
    return [=, upcoming = tile.upcoming(kMaxPrefetchEdges)](auto step) FASTGAT_LAMBDA {
      auto *first = address(neighbor[step.edge(0)]),
           *second = address(neighbor[step.edge(kStepEdges<kPitch> - 1)]);
      if constexpr (kCount > 1) asm("" : "+r"(first), "+r"(second));  // or each field gets its own address
      std::array<V, kCount> fields;
      unroll<kCount>([&](auto i) FASTGAT_LAMBDA {
        if constexpr (i * kPitch % 16 == 0) {
          __builtin_prefetch(address(upcoming[step.edge(0)]) + i * kPitch);
          if constexpr (kStepEdges<kPitch> > 1)
            __builtin_prefetch(address(upcoming[step.edge(kStepEdges<kPitch> - 1)]) + i * kPitch);
        }
        fields[i] = join(get(first + i * kPitch), get(second + i * kPitch));
      });
      return fields;
    };
  } else {
    std::array<float*, kCount> copies;
    const int64_t edges = tile.begin(tile.rows);
    unroll<kCount>([&](auto i) FASTGAT_LAMBDA {
      copies[i] = static_cast<float*>(scratch.neighbor_fields[i]);
      store(copies[i] + edges * kPitch, V{});  // a stale subnormal would slow the spare lanes down
    });
#pragma GCC unroll 4
    for (int64_t e = 0; e < edges; ++e) {
      auto* from = address(neighbor[e]);
      unroll<kCount>([&](auto i) FASTGAT_LAMBDA {
        store_first(copies[i] + e * kPitch, get(from + i * kPitch), kPitch);
      });
    }
    return [=](auto step) FASTGAT_LAMBDA {
      std::array<V, kCount> fields;
      unroll<kCount>([&](auto i) FASTGAT_LAMBDA { fields[i] = load<V>(copies[i] + step.e * kPitch); });
      return fields;
    };
  }
}

// Joins the edges of each head by f.
template <int kPitch, class F>
FASTGAT_INLINE N fold(V v, F f) {
  N heads = kPackEdges == 1 ? part<0>(v) : f(part<0>(v), part<1>(v));
  unroll<3>([&](auto step) FASTGAT_LAMBDA {
    constexpr int kFlip = kLanes<N> / 2 >> step;
    if constexpr (kFlip >= kPitch) heads = f(heads, rearranged<1, kLanes<N>, kFlip>(heads));
  });
  return heads;
}

template <int kPitch>
FASTGAT_INLINE N total(V v) {
  return fold<kPitch>(v, [](N a, N b) FASTGAT_LAMBDA { return a + b; });
}

}  // namespace fastgat::cpu::FASTGAT_ISA::additive
