// Scores, dropout and edge terms of a tile, for one vector of heads.
#pragma once

#include "common/dropout.h"
#include "common/score.h"
#include "cpu/simd/pack.h"

namespace fastgat::cpu::FASTGAT_ISA {

// A plain problem is GAT on a sparse graph with scores for each head and nothing per edge. It needs no tests
// for any of these inside its loops.
FASTGAT_INLINE bool is_plain(const Problem& p, const Gradients& grads) {
  const Inputs& in = p.in;
  return !p.is_v2() && !p.is_dense && !in.edge_term && !in.edge_bias && !in.edge_weight && !grads.attention &&
         (p.heads == 1 || (in.src.head_stride == 1 && in.dst.head_stride == 1));
}

template <class S, bool kPlain>
class Heads {
 public:
  using N = Narrow<S>;  // a row's numbers
  using V = Wide<S>;    // a pack's
  using U = Vec<uint32_t, kLanes<N>>;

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
        count(std::min<int64_t>(job.problem.heads - first, kLanes<N>)),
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
    const U heads = lane_numbers<U>() + uint32_t(first);
    salt_ = for_each_edge(has_dropout_ ? dropout_salt(*job.problem.dropout.seed, tile.sample, heads) : U{});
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
    if (!kPlain && column.is_shared) return splat<N>(*at);
    return count == kLanes<N> ? load<N>(at) : load_first<N>(at, count);
  }
  FASTGAT_INLINE void set(Column column, int64_t row, N v) const {
    S* at = column.data + row * column.stride;
    count == kLanes<N> ? store(at, v) : store_first(at, v, count);
  }
  // The same for a tensor [edge ids, H].
  template <int kCount>
  FASTGAT_INLINE V get(Column column, Pack<S, kCount> pack) const {
    return pack.map([&](int64_t e) FASTGAT_LAMBDA { return get(column, edge_id(pack.r, e)); });
  }
  template <int kCount>
  FASTGAT_INLINE void set(Column column, Pack<S, kCount> pack, V v) const {
    pack.each(v, [&](int64_t e, N lanes) FASTGAT_LAMBDA { set(column, edge_id(pack.r, e), lanes); });
  }
  // These heads' place in a chunk's partial results.
  FASTGAT_INLINE N& partial(int64_t offset) const {
    return *reinterpret_cast<N*>(static_cast<S*>(tile.partial) + offset + first);
  }

  FASTGAT_INLINE bool is_v2() const { return !kPlain && is_v2_; }
  // Where the tile's edge e, in its row r, is found in per-edge tensors and in dropout's hash.
  FASTGAT_INLINE int64_t edge_id(int64_t r, int64_t e) const {
    if (kPlain || !row_step_) return uint32_t(tile.edge[e]);
    return (tile.first_row + r) * row_step_ + tile.neighbor[e] * neighbor_step_;
  }

  // `nodes` is score_dst + score_src for GAT, and what a sweep found for GATv2.
  template <class P>
  FASTGAT_INLINE Score score(V nodes, P pack) const {
    Score score{nodes, splat<V>(1)};
    if (!is_v2()) {
      const V z = !kPlain && term_ ? nodes + get(term_, pack) : nodes;
      score = {activation_(z), activation_.slope(z)};
    }
    if (!kPlain && bias_) score.value += get(bias_, pack);
    return score;
  }

  // x times dropout's factor, x times edge_weight, and both.
  template <class P>
  FASTGAT_INLINE V dropped(V x, P pack) const {
    if (!has_dropout_) return x;
    const auto word = [&](int64_t e) FASTGAT_LAMBDA { return splat<U>(dropout_word(edge_id(pack.r, e))); };
    return x * where_kept(dropout_hash(salt_, pack.map(word)), threshold_, scale_);
  }
  template <class P>
  FASTGAT_INLINE V weighted(V x, P pack) const {
    return !kPlain && weight_ ? x * get(weight_, pack) : x;
  }
  template <class P>
  FASTGAT_INLINE V scaled(V x, P pack) const {
    return weighted(dropped(x, pack), pack);
  }

 private:
  bool is_v2_;
  int64_t row_step_, neighbor_step_;  // of a dense graph's edge ids; the first is 0 on a sparse graph
  Activation<V> activation_;
  bool has_dropout_;
  uint32_t threshold_;
  V scale_;
  Joined<U> salt_;
  Column term_, bias_, weight_;
};

// Calls f with each vector of heads.
template <class S, bool kPlain, class F>
FASTGAT_INLINE void for_heads(const Job& job, const Tile& tile, bool by_src, F f) {
  for (int64_t first = 0; first < job.problem.heads; first += kLanes<Narrow<S>>) {
    f(Heads<S, kPlain>(job, tile, first, by_src));
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA
