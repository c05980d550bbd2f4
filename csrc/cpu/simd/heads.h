// Scores, dropout and edge terms of a tile, for one vector of heads.
#pragma once

#include "common/dropout.h"
#include "cpu/simd/sweep_ops.h"

namespace fastgat::cpu::FASTGAT_ISA {

// A plain problem is GAT on a sparse graph with whole vectors of heads and no edge term. It needs no tests
// for any of these inside its loops.
template <class S>
FASTGAT_INLINE bool is_plain(const Problem& p) {
  const Inputs& in = p.in;
  return !p.is_v2() && !p.is_dense && !in.edge_term && !in.edge_bias && !in.edge_weight &&
         p.heads % kLanes<Narrow<S>> == 0 && in.src.head_stride == 1 && in.dst.head_stride == 1;
}

template <class S, bool kPlain>
class Heads {
 public:
  using V = Narrow<S>;
  using U = Vec<uint32_t, kLanes<V>>;

  // These heads of a tensor [rows, H].
  struct Column {
    S* data;
    int64_t stride, count;
    bool is_shared;  // one number serves all heads

    FASTGAT_INLINE explicit operator bool() const { return data != nullptr; }
    FASTGAT_INLINE V operator[](int64_t row) const {
      const S* at = data + row * stride;
      if (!kPlain && is_shared) return splat<V>(*at);
      return kPlain || count == kLanes<V> ? load<V>(at) : load_first<V>(at, count);
    }
    FASTGAT_INLINE void set(int64_t row, V v) const {
      if (kPlain || count == kLanes<V>) return store(data + row * stride, v);
      store_first(data + row * stride, v, count);
    }
  };

  // These heads of an array in scratch, whose rows are whole vectors.
  struct Padded {
    S* data;
    int64_t pitch;

    FASTGAT_INLINE V& operator[](int64_t row) const { return *reinterpret_cast<V*>(data + row * pitch); }
  };

  struct Score {
    V value, slope;  // e, and its derivative by z
  };

  FASTGAT_INLINE Heads(const Job& job, const Tile& tile, int64_t first, bool by_src)
      : tile_(tile),
        first_(first),
        count_(job.problem.heads - first < kLanes<V> ? job.problem.heads - first : kLanes<V>),
        pitch_(job.pitch),
        is_v2_(job.problem.is_v2()),
        ids_(job.problem, by_src),
        activation_{splat<V>(job.problem.slope_above), splat<V>(job.problem.slope_below)},
        has_dropout_(job.problem.dropout.seed),
        threshold_(job.problem.dropout.threshold),
        scale_(splat<V>(job.problem.dropout.scale)),
        term_(scores(job.problem.in.edge_term)),
        bias_(column(job.problem.in.edge_bias)),
        weight_(column(job.problem.in.edge_weight)) {
    const U heads = lane_numbers<U>() + uint32_t(first);
    salt_ = has_dropout_ ? dropout_salt(*job.problem.dropout.seed, tile.sample, heads) : U{};
  }

  FASTGAT_INLINE Column column(const View& view) const {
    if (!view) return {};
    return {view.row<S>(tile_.sample, 0) + first_ * view.head_stride, view.row_stride, count_,
            !view.head_stride};
  }
  // As `column`, for a view that holds scores in GAT and features in GATv2.
  FASTGAT_INLINE Column scores(const View& view) const { return is_v2() ? Column{} : column(view); }
  // The rows' shifts (part 0) or inverse sums (part 1).
  FASTGAT_INLINE Column stats(const View& view, int part) const {
    if (!view) return {};
    return {view.row<S>(tile_.sample, 0) + part * view.head_stride + first_, view.row_stride, count_, false};
  }
  FASTGAT_INLINE Padded padded(void* array) const { return {static_cast<S*>(array) + first_, pitch_}; }
  FASTGAT_INLINE V& partial(int64_t offset) const {
    return padded(static_cast<S*>(tile_.partial) + offset)[0];
  }

  FASTGAT_INLINE bool is_v2() const { return !kPlain && is_v2_; }
  FASTGAT_INLINE int64_t edge_id(int64_t row, int64_t e) const {
    return kPlain ? uint32_t(tile_.edge[e]) : ids_(tile_, row, e);
  }

  // `nodes` is score_dst + score_src for GAT, and what the sweep found for GATv2.
  FASTGAT_INLINE Score score(V nodes, int64_t id) const {
    Score score{nodes, splat<V>(1)};
    if (!is_v2()) {
      const V z = !kPlain && term_ ? nodes + term_[id] : nodes;
      score = {activation_(z), activation_.slope(z)};
    }
    if (!kPlain && bias_) score.value += bias_[id];
    return score;
  }

  // x times dropout's factor, x times edge_weight, and both.
  FASTGAT_INLINE V dropped(V x, int64_t id) const {
    return has_dropout_ ? x * where_kept(dropout_hash(salt_, dropout_word(id)), threshold_, scale_) : x;
  }
  FASTGAT_INLINE V weighted(V x, int64_t id) const { return !kPlain && weight_ ? x * weight_[id] : x; }
  FASTGAT_INLINE V scaled(V x, int64_t id) const { return weighted(dropped(x, id), id); }

 private:
  Tile tile_;
  int64_t first_, count_, pitch_;
  bool is_v2_;
  EdgeIds ids_;
  Activation<V> activation_;
  bool has_dropout_;
  uint32_t threshold_;
  V scale_;
  U salt_;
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
