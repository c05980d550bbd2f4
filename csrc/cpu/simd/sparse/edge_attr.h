// The share of edge_attr in a tile, for one vector of heads. `Projected` in fastgat/backends/interface.py
// states the formulas. Arrays of N have an entry for each edge of the tile, except for `scales`.
#pragma once

#include "cpu/simd/sparse/heads.h"

namespace fastgat::cpu::FASTGAT_ISA {

// An edge's features are shared by all heads, so each vector of them is loaded once and meets every head.
template <class S>
struct EdgeAttr {
  using N = Narrow<S>;

  // to = start + <the target's row of `by_target`, edge_attr>. `start` may be null, or the same as `to`.
  static void dots(const Job& job, Heads<S> heads, bool by_src, const View& by_target, const N* start, N* to);

  // Each target's row of `by_target`, or a chunk's partial one, becomes its sum of weight * edge_attr. Unless
  // `scales` is null, that is multiplied by the row's entry there.
  static void sums(const Job& job, Heads<S> heads, const N* weights, const N* scales, const View& by_target);

  // The gradient of edge_attr, in a tile of targets.
  static void gradient(const Job& job, Heads<S> heads, const N* d_scores, const N* weights);
};

// The heads and features of a loop. With kFeatures, it is a full vector of heads, and all is unrolled.
template <class S, int kFeatures>
struct AttrShape {
  using N = Narrow<S>;
  static constexpr int kStep = kLanes<N>;
  int64_t given_heads, given_features;

  // A vector of features. The last may have fewer lanes.
  template <bool kIsWhole>
  struct Piece {
    int64_t first, lanes;

    FASTGAT_INLINE N get(const S* row) const {
      return kIsWhole ? load<N>(row + first) : load_first<N>(row + first, lanes);
    }
    FASTGAT_INLINE void set(S* row, N v) const {
      kIsWhole ? store(row + first, v) : store_first(row + first, v, lanes);
    }
  };

  FASTGAT_INLINE int64_t features() const { return kFeatures ? kFeatures : given_features; }
  template <class F>
  FASTGAT_INLINE void for_heads(F f) const {
    unroll<kStep>([&](auto head) FASTGAT_LAMBDA {
      if (kFeatures || head < given_heads) f(head);
    });
  }
  template <class F>
  FASTGAT_INLINE void for_pieces(F f) const {
    if constexpr (kFeatures > 0) {
      unroll<kFeatures / kStep>([&](auto i) FASTGAT_LAMBDA { f(Piece<true>{i * kStep, kStep}); });
    } else {
      int64_t first = 0;
      for (; first + kStep <= given_features; first += kStep) f(Piece<true>{first, kStep});
      if (first < given_features) f(Piece<false>{first, given_features - first});
    }
  }
  // Requests the first `rows` rows of features, up to the size from which the processor finds the rest
  // itself.
  FASTGAT_INLINE void prefetch(const S* row, int64_t rows = 1) const {
    const int64_t count = std::min<int64_t>(rows * features(), 512 / sizeof(S));
    for (int64_t at = 0; at < count; at += 64 / sizeof(S)) __builtin_prefetch(row + at);
  }
};

template <class S, class F>
FASTGAT_INLINE void with_attr_shape(const Job& job, const Heads<S>& heads, F f) {
  const int64_t features = job.problem.projected.features;
  if constexpr (std::is_same_v<S, float>) {
    if (heads.count == kLanes<Narrow<S>> && features == 8) return f(AttrShape<S, 8>{heads.count, features});
    if (heads.count == kLanes<Narrow<S>> && features == 16) return f(AttrShape<S, 16>{heads.count, features});
  }
  f(AttrShape<S, 0>{heads.count, features});
}

// One head's number in a vector of heads, in all lanes.
template <class N>
FASTGAT_INLINE N of_head(const N& heads, int head) {
  return splat<N>(reinterpret_cast<const Element<N>*>(&heads)[head]);
}

template <class S>
__attribute__((noinline)) void EdgeAttr<S>::dots(const Job& job, Heads<S> heads, bool by_src,
                                                 const View& by_target, const N* start, N* to) {
  const Tile tile = heads.tile;
  const View attr = job.problem.in.edge_attr, targets = by_target;
  const int32_t* upcoming = tile.upcoming(kMaxPrefetchEdges);
  with_attr_shape(job, heads, [&](auto shape) FASTGAT_LAMBDA {
    const auto row_of = [&](int64_t target) FASTGAT_LAMBDA {
      return targets.row<S>(tile.sample, target) + heads.first * shape.features();
    };
    for (int64_t r = 0; r < tile.rows; ++r) {
      if (!by_src) shape.prefetch(row_of(tile.first_row + r + 2), heads.count);
      for (int64_t e = tile.begin(r), end = tile.end(r); e < end; ++e) {
        shape.prefetch(attr.row<S>(tile.sample, heads.upcoming_id(r, e)));
        if (by_src) shape.prefetch(row_of(upcoming[e]), heads.count);
        const S* features = attr.row<S>(tile.sample, heads.edge_id(r, e));
        const S* target = row_of(by_src ? tile.neighbor[e] : tile.first_row + r);
        N products[kLanes<N>] = {};
        shape.for_pieces([&](auto piece) FASTGAT_LAMBDA {
          const N x = piece.get(features);
          shape.for_heads([&](auto head) FASTGAT_LAMBDA {
            products[head] = fma(piece.get(target + head * shape.features()), x, products[head]);
          });
        });
        const N found = sum_each(products);
        to[e] = start ? start[e] + found : found;
      }
    }
  });
}

template <class S>
__attribute__((noinline)) void EdgeAttr<S>::sums(const Job& job, Heads<S> heads, const N* weights,
                                                 const N* scales, const View& by_target) {
  const Tile tile = heads.tile;
  const View attr = job.problem.in.edge_attr;
  with_attr_shape(job, heads, [&](auto shape) FASTGAT_LAMBDA {
    for (int64_t r = 0; r < tile.rows; ++r) {
      S* row = tile.partial ? static_cast<S*>(tile.partial) + job.partial.attr
                            : by_target.row<S>(tile.sample, tile.first_row + r);
      shape.for_pieces([&](auto piece) FASTGAT_LAMBDA {
        N totals[kLanes<N>] = {};
        for (int64_t e = tile.begin(r), end = tile.end(r); e < end; ++e) {
          const N x = piece.get(attr.row<S>(tile.sample, heads.edge_id(r, e)));
          shape.for_heads([&](auto head) FASTGAT_LAMBDA {
            totals[head] = fma(of_head(weights[e], head), x, totals[head]);
          });
        }
        shape.for_heads([&](auto head) FASTGAT_LAMBDA {
          piece.set(row + (heads.first + head) * shape.features(),
                    scales ? totals[head] * of_head(scales[r], head) : totals[head]);
        });
      });
    }
  });
}

// A tile's vectors of heads take turns in one thread. The first writes an edge's gradient, and the others add
// to it.
template <class S>
__attribute__((noinline)) void EdgeAttr<S>::gradient(const Job& job, Heads<S> heads, const N* d_scores,
                                                     const N* weights) {
  const Tile tile = heads.tile;
  const View d_attr = job.grads.in.edge_attr;
  const Projected& projected = job.problem.projected;
  with_attr_shape(job, heads, [&](auto shape) FASTGAT_LAMBDA {
    for (int64_t r = 0; r < tile.rows; ++r) {
      const S* query =
          projected.query.row<S>(tile.sample, tile.first_row + r) + heads.first * shape.features();
      const S* d_sums =
          projected.d_sums.row<S>(tile.sample, tile.first_row + r) + heads.first * shape.features();
      for (int64_t e = tile.begin(r), end = tile.end(r); e < end; ++e) {
        shape.prefetch(d_attr.row<S>(tile.sample, heads.upcoming_id(r, e)));
        S* to = d_attr.row<S>(tile.sample, heads.edge_id(r, e));
        shape.for_pieces([&](auto piece) FASTGAT_LAMBDA {
          N from_keys = heads.first ? piece.get(to) : N{}, from_values{};
          shape.for_heads([&](auto head) FASTGAT_LAMBDA {
            const int64_t at = head * shape.features();
            from_keys = fma(of_head(d_scores[e], head), piece.get(query + at), from_keys);
            from_values = fma(of_head(weights[e], head), piece.get(d_sums + at), from_values);
          });
          piece.set(to, from_keys + from_values);
        });
      }
    }
  });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
