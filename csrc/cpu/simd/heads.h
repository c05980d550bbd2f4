// Scores, dropout and edge terms of a tile, for one vector of heads.
#pragma once

#include "common/dropout.h"
#include "common/score.h"
#include "cpu/simd/pack.h"

namespace fastgat::cpu::FASTGAT_ISA {

// A plain problem is GAT with scores for each head and nothing per edge. It needs no tests for any of these
// inside its loops. If it has one narrow head, as most output layers do, its edges take the lanes.
enum class Kind { kGeneral, kPlain, kOneHead };

FASTGAT_INLINE Kind kind_of(const Problem& p, const Gradients& grads) {
  const Inputs& in = p.in;
  if (p.is_v2() || in.edge_term || in.edge_bias || in.edge_weight || grads.attention) return Kind::kGeneral;
  if (p.heads == 1) return p.width <= kMaxOneHeadWidth ? Kind::kOneHead : Kind::kPlain;
  return in.src.head_stride == 1 && in.dst.head_stride == 1 ? Kind::kPlain : Kind::kGeneral;
}

template <class S, Kind kKind>
class Heads {
 public:
  static constexpr bool kPlain = kKind != Kind::kGeneral, kOneHead = kKind == Kind::kOneHead;
  using Lanes = std::conditional_t<kOneHead, EdgeLanes<S>, HeadLanes<S>>;
  using N = typename Lanes::N;
  using V = typename Lanes::V;

  // These heads of a tensor [rows, H].
  struct Column {
    S* data;
    int64_t stride;
    bool is_shared;  // one number serves all heads

    FASTGAT_INLINE explicit operator bool() const { return data != nullptr; }
  };

  struct Score {
    V value, slope;  // e, and its derivative by z
  };

  const Tile tile;
  const int64_t first, count;

  FASTGAT_INLINE Heads(const Job& job, const Tile& tile, int64_t first, bool by_src)
      : tile(tile),
        first(first),
        count(std::min<int64_t>(job.problem.heads - first, Lanes::kHeads)),
        is_v2_(job.problem.is_v2()),
        row_step_(!job.problem.is_dense ? 0
                  : by_src              ? 1
                                        : job.problem.by_src.count),
        neighbor_step_(by_src ? job.problem.by_src.count : 1),
        activation_{splat<V>(job.problem.slope_above), splat<V>(job.problem.slope_below)},
        has_dropout_(job.problem.dropout.seed),
        threshold_(job.problem.dropout.threshold),
        scale_(splat<V>(job.problem.dropout.scale)),
        term_(scores(job.problem.in.edge_term)),
        bias_(column(job.problem.in.edge_bias)),
        weight_(column(job.problem.in.edge_weight)) {
    const Hashes heads = lane_numbers<Hashes>() % Lanes::kHeads + uint32_t(first);
    salt_ = has_dropout_ ? dropout_salt(*job.problem.dropout.seed, tile.sample, heads) : Hashes{};
  }

  FASTGAT_INLINE Column column(const View& view) const {
    if (!view) return {};
    return {view.row<S>(tile.sample, 0) + first * view.head_stride, view.row_stride, !view.head_stride};
  }
  // As `column`, for a view that holds scores in GAT and features in GATv2.
  FASTGAT_INLINE Column scores(const View& view) const { return is_v2() ? Column{} : column(view); }
  // The rows' shifts (part 0) or inverse sums (part 1).
  FASTGAT_INLINE Column stats(const View& view, int part) const {
    if (!view) return {};
    return {view.row<S>(tile.sample, 0) + part * view.head_stride + first, view.row_stride, false};
  }
  FASTGAT_INLINE N get(Column column, int64_t row) const {
    const S* at = column.data + row * column.stride;
    if constexpr (kOneHead) {
      return *at;
    } else {
      if (!kPlain && column.is_shared) return splat<N>(*at);
      return count == kLanes<N> ? load<N>(at) : load_first<N>(at, count);
    }
  }
  FASTGAT_INLINE void set(Column column, int64_t row, N v) const {
    S* at = column.data + row * column.stride;
    if constexpr (kOneHead) {
      *at = v;
    } else {
      count == kLanes<N> ? store(at, v) : store_first(at, v, count);
    }
  }
  // The same for a tensor [edge ids, H]. A plain problem has only its own, which are in the edges' order.
  template <class P>
  FASTGAT_INLINE V get_edges(Column column, P pack) const {
    return pack.map([&](int64_t e) FASTGAT_LAMBDA { return get(column, place(pack.r, e)); });
  }
  template <class P>
  FASTGAT_INLINE void set_edges(Column column, P pack, V v) const {
    pack.each(v, [&](int64_t e, N lanes) FASTGAT_LAMBDA { set(column, place(pack.r, e), lanes); });
  }
  // These heads' place in a chunk's partial results.
  FASTGAT_INLINE N& partial(int64_t offset) const {
    return *reinterpret_cast<N*>(static_cast<S*>(tile.partial) + offset + first);
  }

  template <class F>
  FASTGAT_INLINE void for_packs(int64_t r, F f) const {
    Lanes::for_packs(tile, r, [&](auto pack, auto) FASTGAT_LAMBDA { f(pack); });
  }

  FASTGAT_INLINE bool is_v2() const { return !kPlain && is_v2_; }
  // Where the tile's edge e, in its row r, is found in per-edge tensors and in dropout's hash.
  FASTGAT_INLINE int64_t edge_id(int64_t r, int64_t e) const {
    if (!row_step_) return uint32_t(tile.edge[e]);
    return (tile.first_row + r) * row_step_ + tile.neighbor[e] * neighbor_step_;
  }

  // `nodes` is score_dst + score_src for GAT, and what a sweep found for GATv2.
  template <class P>
  FASTGAT_INLINE Score score(V nodes, P pack) const {
    Score score{nodes, splat<V>(1)};
    if (!is_v2()) {
      const V z = !kPlain && term_ ? nodes + get_edges(term_, pack) : nodes;
      score = {activation_(z), activation_.slope(z)};
    }
    if (!kPlain && bias_) score.value += get_edges(bias_, pack);
    return score;
  }

  // x times dropout's factor, x times edge_weight, and both.
  template <class P>
  FASTGAT_INLINE V dropped(V x, P pack) const {
    if (!has_dropout_) return x;
    const auto word = [&](int64_t e) FASTGAT_LAMBDA {
      if constexpr (kOneHead) {
        return dropout_word(edge_id(pack.r, e));
      } else {
        return splat<Vec<uint32_t, Lanes::kHeads>>(dropout_word(edge_id(pack.r, e)));
      }
    };
    return x * where_kept(dropout_hash(salt_, pack.map(word)), threshold_, scale_);
  }
  template <class P>
  FASTGAT_INLINE V weighted(V x, P pack) const {
    return !kPlain && weight_ ? x * get_edges(weight_, pack) : x;
  }
  template <class P>
  FASTGAT_INLINE V scaled(V x, P pack) const {
    return weighted(dropped(x, pack), pack);
  }

 private:
  using Hashes = Vec<uint32_t, kLanes<V>>;

  FASTGAT_INLINE int64_t place(int64_t r, int64_t e) const { return kPlain ? tile.edge[e] : edge_id(r, e); }

  bool is_v2_;
  int64_t row_step_, neighbor_step_;  // of a dense graph's edge ids; the first is 0 on a sparse graph
  Activation<V> activation_;
  bool has_dropout_;
  uint32_t threshold_;
  V scale_;
  Hashes salt_;
  Column term_, bias_, weight_;
};

// Calls f with each vector of heads.
template <class S, Kind kKind, class F>
FASTGAT_INLINE void for_heads(const Job& job, const Tile& tile, bool by_src, F f) {
  for (int64_t first = 0; first < job.problem.heads; first += kLanes<Narrow<S>>) {
    f(Heads<S, kKind>(job, tile, first, by_src));
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA
