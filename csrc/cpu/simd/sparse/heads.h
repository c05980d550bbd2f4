// Scores, dropout and edge terms of a tile, for one vector of heads.
#pragma once

#include "common/dropout.h"
#include "common/scores/scores.h"
#include "cpu/simd/sparse/pack.h"

namespace fastgat::cpu::FASTGAT_ISA {

// A score without channels is so cheap that the loops over edges compute it in passing, with this policy. The
// others have sweeps of their own, in channels.cpp.
using ScalarScore = AdditiveScore;

// N has a lane for each head, and V has kPitch lanes for each of some edges.
template <class S, int kPitch = kLanes<Narrow<S>>>
class Heads {
 public:
  using N = Narrow<S>;
  using V = Wide<S>;
  using Hashes = Vec<uint32_t, kLanes<V>>;

  // These heads of a tensor [rows, H].
  struct Column {
    S* data;
    int64_t stride;
    bool is_shared;  // one number serves all heads

    FASTGAT_INLINE explicit operator bool() const { return data != nullptr; }
  };

  struct Score {
    V value, slope;  // e, and for a score without channels its derivative by src, dst and edge_term
  };

  const Tile tile;
  const int64_t first, count;
  const ScoreConstants<V> constants;
  const bool has_channels, has_dropout;

  FASTGAT_INLINE Heads(const Job& job, const Tile& tile, int64_t first, bool by_src)
      : tile(tile),
        first(first),
        count(std::min<int64_t>(job.problem.heads - first, kPitch)),
        constants(ScoreConstants<V>::template of<S>(job.problem)),
        has_channels(job.problem.has_channels()),
        has_dropout(job.problem.dropout.seed),
        row_step_(!job.problem.is_dense ? 0
                  : by_src              ? 1
                                        : job.problem.by_src.count),
        neighbor_step_(by_src ? job.problem.by_src.count : 1),
        ahead_(tile.ptr ? tile.upcoming(kTermPrefetchEdges) - tile.neighbor : 0),
        threshold_(job.problem.dropout.threshold),
        scale_(splat<V>(job.problem.dropout.scale)),
        term_(scores(job.problem.in.edge_term)),
        bias_(column(job.problem.in.edge_bias)),
        weight_(column(job.problem.in.edge_weight)) {
    const Hashes heads = lane_numbers<Hashes>() % kPitch + uint32_t(first);
    salt_ = has_dropout ? dropout_salt(*job.problem.dropout.seed, tile.sample, heads) : Hashes{};
  }

  FASTGAT_INLINE Column column(const View& view) const {
    if (!view) return {};
    return {view.row<S>(tile.sample, 0) + first * view.head_stride, view.row_stride, !view.head_stride};
  }
  // As `column`, for src, dst, edge_term or a gradient of theirs. It is absent if the score has channels.
  FASTGAT_INLINE Column scores(const View& view) const { return has_channels ? Column{} : column(view); }
  // One part of a tensor [rows, 2, H]. In `Problem::stats`, these are the shifts and the inverse sums.
  FASTGAT_INLINE Column stats(const View& view, int part) const {
    if (!view) return {};
    return {view.row<S>(tile.sample, 0) + part * view.head_stride + first, view.row_stride, false};
  }
  FASTGAT_INLINE N get(Column column, int64_t row) const {
    const S* at = column.data + row * column.stride;
    if (kPitch == 1 || seldom(column.is_shared)) return splat<N>(*at);
    return kPitch == kLanes<N> && count == kPitch ? load<N>(at) : load_first<N>(at, count);
  }
  FASTGAT_INLINE void set(Column column, int64_t row, N v) const {
    S* at = column.data + row * column.stride;
    kPitch == 1 || count == kPitch ? store_first(at, v, kPitch) : store_first(at, v, count);
  }
  // The same for a tensor [edge ids, H].
  template <class P>
  FASTGAT_INLINE V get_edges(Column column, P pack) const {
    return pack.map([&](int64_t e) FASTGAT_LAMBDA { return get(column, visit(column, pack.r, e)); });
  }
  template <class P>
  FASTGAT_INLINE void set_edges(Column column, P pack, V v) const {
    pack.each(v, [&](int64_t e, N lanes) FASTGAT_LAMBDA { set(column, visit(column, pack.r, e), lanes); });
  }
  // These heads' place in a chunk's partial results.
  FASTGAT_INLINE N& partial(int64_t offset) const {
    return *reinterpret_cast<N*>(static_cast<S*>(tile.partial) + offset + first);
  }

  template <class F>
  FASTGAT_INLINE void for_packs(int64_t r, F f) const {
    for_groups<S, kPackEdges>(tile, r, [&](auto pack, auto) FASTGAT_LAMBDA { f(pack); });
  }

  // Where the tile's edge e, in its row r, is found in per-edge tensors and in dropout's hash.
  FASTGAT_INLINE int64_t edge_id(int64_t r, int64_t e) const {
    if (!seldom(row_step_)) return uint32_t(tile.edge[e]);
    return (tile.first_row + r) * row_step_ + tile.neighbor[e] * neighbor_step_;
  }

  // The id of an edge some way ahead, to prefetch its data, since one of the passes meets the ids in no
  // order.
  FASTGAT_INLINE int64_t upcoming_id(int64_t r, int64_t e) const { return edge_id(r, e + ahead_); }

  // A pack's scores, if they have no channels.
  template <class P>
  FASTGAT_INLINE Score scalar_score(V dst, V src, P pack) const {
    const Channel<V> channel = term_ ? Channel<V>(dst, src, get_edges(term_, pack)) : Channel<V>(dst, src);
    const auto [left, right] = ScalarScore::summand(constants, channel, V{});
    return {ScalarScore::scaled(constants, left * right), ScalarScore::by_src(constants, channel)};
  }
  // The scores with edge_bias. Those with channels lie in `swept`. Only the others call `dst` and `src`.
  template <class P, class Dst, class Src>
  FASTGAT_INLINE Score score(P pack, const N* swept, Dst dst, Src src) const {
    Score score = has_channels ? Score{pack.get(swept), splat<V>(1)} : scalar_score(dst(), src(), pack);
    if (seldom(bias_)) score.value += get_edges(bias_, pack);
    return score;
  }

  // Dropout's factors, from the `dropout_word` of each lane's edge.
  FASTGAT_INLINE V kept(Hashes words) const {
    return where_kept(dropout_hash(salt_, words), threshold_, scale_);
  }

  // x times dropout's factor, x times edge_weight, and both.
  template <class P>
  FASTGAT_INLINE V dropped(V x, P pack) const {
    if (!seldom(has_dropout)) return x;
    const auto word = [&](int64_t e) FASTGAT_LAMBDA {
      return splat<Vec<uint32_t, kPitch>>(dropout_word(edge_id(pack.r, e)));
    };
    return x * kept(pack.map(word));
  }
  template <class P>
  FASTGAT_INLINE V weighted(V x, P pack) const {
    return seldom(weight_) ? x * get_edges(weight_, pack) : x;
  }
  template <class P>
  FASTGAT_INLINE V scaled(V x, P pack) const {
    return weighted(dropped(x, pack), pack);
  }

 private:
  FASTGAT_INLINE int64_t visit(Column column, int64_t r, int64_t e) const {
    __builtin_prefetch(column.data + upcoming_id(r, e) * column.stride);
    return edge_id(r, e);
  }

  int64_t row_step_, neighbor_step_;  // of a dense graph's edge ids; the first is 0 on a sparse graph
  int64_t ahead_;
  uint32_t threshold_;
  V scale_;
  Hashes salt_;
  Column term_, bias_, weight_;
};

// Calls f with each vector of heads.
template <class S, int kPitch = kLanes<Narrow<S>>, class F>
FASTGAT_INLINE void for_heads(const Job& job, const Tile& tile, bool by_src, F f) {
  for (int64_t first = 0; first < job.problem.heads; first += kPitch) {
    f(Heads<S, kPitch>(job, tile, first, by_src));
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA
