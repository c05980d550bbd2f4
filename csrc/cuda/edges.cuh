// The walker that the passes of attention share: it gathers from the neighbours and computes scores.
#pragma once

#include "common/dropout.h"
#include "cuda/layout.cuh"

namespace fastgat::cuda {

// Plain: no edge terms and no gradient of attention, a head within one warp, and for GATv2 value = x_src.
template <class Stored, bool kIsV2, bool kIsPlain>
struct Variant {
  using T = Stored;
  static constexpr bool kV2 = kIsV2, kPlain = kIsPlain;
};

enum class Walk { kWeights, kForward, kTargets, kSources };

// A walk fills what its pass reads; the rest costs no registers.
template <class T>
struct Edge {
  using S = Sum<T>;
  bool is_real;  // if not, the rest is of node 0 and must be ignored
  int neighbor;
  int64_t id;
  Pack<T> message;  // the neighbour's value or, on a walk over sources, its d_out
  Pack<T> x, feat;  // GATv2: the neighbour's features, and edge_feat
  S other, term;    // GAT: the neighbour's score, and edge_score
  S bias, weight, d_attention;
  Target<S> target;  // on a walk over sources

  S score;
  S keep;  // dropout's factor
  S dot;   // <d_out, value> + d_attention
};

// A target's softmax as forward left it, which turns a score back into its weight.
template <class T>
struct SavedSoftmax {
  Sum<T> shift, inverse_sum;

  FASTGAT_DEVICE void load(const Problem& p, const Lane<T>& lane, const Span& span) {
    shift = span.is_real() ? __ldg(lane.stat(p.stats, span.row, 0)) : 0;
    inverse_sum = span.is_real() ? __ldg(lane.stat(p.stats, span.row, 1)) : 0;
  }
  FASTGAT_DEVICE Sum<T> operator()(Sum<T> score) const { return exp(score - shift) * inverse_sum; }
};

template <class V, Walk kWalk>
struct Edges : Slots {
  using T = typename V::T;
  using S = Sum<T>;
  static constexpr bool kV2 = V::kV2, kPlain = V::kPlain;
  static constexpr bool kSources = kWalk == Walk::kSources, kDots = kSources || kWalk == Walk::kTargets;
  // Half as many where an edge takes twice the registers.
  static constexpr int kCount = kPlain && !(kV2 && kSources) ? kInFlight : kInFlight / 2;
  using Batch = Edge<T>[kCount];

  const Job& job;
  const Problem& p;
  const Lane<T>& lane;
  const Activation<S> activation;
  const Column<T> messages, xs;  // of the neighbours
  const Column<S> scores;        // or, on a walk over sources, their Target
  S own_score = 0;
  Pack<T> own_x{}, own_message{};
  Wide<T> att{};
  uint32_t salt = 0;

  FASTGAT_DEVICE Edges(const Job& job, const Lane<T>& lane, const Span& span)
      : Slots(kSources ? job.problem.by_src : job.problem.by_dst, span),
        job(job),
        p(job.problem),
        lane(lane),
        activation(job.constants(S{}).activation),
        messages(lane.packs(kSources ? job.grads.out : p.in.value, p.width)),
        xs(kV2 ? lane.packs(kSources ? p.in.dst : p.in.src, p.channels) : messages),
        scores(kSources ? lane.target(job, 0)
               : kV2    ? nullptr
                        : lane.scalar(p.in.src, 0),
               kSources ? 4 * p.heads : p.in.src.row_stride) {
    const View& own = kSources ? p.in.src : p.in.dst;
    if constexpr (kV2) {
      own_x = lane.load(own, p.channels, span.row, span.is_real());
      att = lane.att(p, lane.column);
    } else if (span.is_real()) {
      own_score = __ldg(lane.scalar(own, span.row));
    }
    if constexpr (kSources && kV2 && kPlain) {
      own_message = own_x;
    } else if constexpr (kDots) {
      own_message = lane.load(kSources ? p.in.value : job.grads.out, p.width, span.row, span.is_real());
    }
    if (p.dropout.seed) salt = dropout_salt<uint32_t>(__ldg(p.dropout.seed), lane.sample, lane.head);
  }

  // The argument of the activation: GAT's one, or GATv2's in column i of the pack.
  FASTGAT_DEVICE S z(const Edge<T>& edge, int i) const {
    if constexpr (kV2) return sum_of(own_x[i], edge.x[i], edge.feat[i]);
    return sum_of(own_score, edge.other, edge.term);
  }
  FASTGAT_DEVICE S weighted(const Edge<T>& edge, S x) const { return kPlain ? x : x * edge.weight; }

  // Only starts loads: to use one here would hold up the next edge's.
  FASTGAT_DEVICE Edge<T> gather(int position, int neighbor) const {
    Edge<T> edge{};
    edge.is_real = position < span.count;
    edge.neighbor = neighbor;
    edge.keep = 1;
    if constexpr (kV2) edge.x = Pack<T>::load(xs[neighbor]);
    if constexpr (kV2 && kPlain && !kSources) {
      edge.message = edge.x;
    } else if constexpr (kWalk != Walk::kWeights) {
      edge.message = Pack<T>::load(messages[neighbor]);
    }
    if constexpr (kSources) {
      edge.target = Target<S>::load(scores[neighbor]);
      edge.other = edge.target[kScore];
    } else if constexpr (!kV2) {
      edge.other = __ldg(scores[neighbor]);
    }
    return edge;
  }

  FASTGAT_DEVICE void complete(int first, Batch& batch) const { identify(first, batch), evaluate(batch); }

 private:
  FASTGAT_DEVICE int dst_of(const Edge<T>& edge) const { return kSources ? edge.neighbor : span.row; }
  FASTGAT_DEVICE int src_of(const Edge<T>& edge) const { return kSources ? span.row : edge.neighbor; }

  // Both walks get the same bits, because the first sum commutes.
  FASTGAT_DEVICE static S sum_of(S own, S other, S term) { return kPlain ? own + other : own + other + term; }

  FASTGAT_DEVICE S edge_scalar(const View& view, const Edge<T>& edge, S absent) const {
    return view && edge.is_real ? __ldg(lane.scalar(view, edge.id)) : absent;
  }

  // All that needs the edges' ids. The branch also keeps nvcc from moving a gather behind another's use.
  FASTGAT_DEVICE void identify(int first, Batch& batch) const {
    if (kPlain && !p.dropout.seed) return;
    int listed[kCount];
    read(ids, first, listed);
    FASTGAT_UNROLL
    for (int k = 0; k < kCount; ++k) {
      Edge<T>& edge = batch[k];
      edge.id = !kPlain && p.is_dense ? dst_of(edge) * p.by_src.count + src_of(edge) : uint32_t(listed[k]);
      if constexpr (!kPlain) gather_terms(edge);
      if (!p.dropout.seed) continue;
      const bool is_kept = dropout_hash(salt, dropout_word(edge.id)) >= p.dropout.threshold;
      edge.keep = is_kept ? job.constants(S{}).dropout_scale : 0;
    }
  }

  FASTGAT_DEVICE void gather_terms(Edge<T>& edge) const {
    if constexpr (kV2) {
      edge.feat = lane.load(p.in.edge_term, p.channels, edge.id, p.in.edge_term && edge.is_real);
    } else {
      edge.term = edge_scalar(p.in.edge_term, edge, 0);
    }
    edge.bias = edge_scalar(p.in.edge_bias, edge, 0);
    edge.weight = edge_scalar(p.in.edge_weight, edge, 1);
    if constexpr (kDots) edge.d_attention = edge_scalar(job.grads.attention, edge, 0);
  }

  FASTGAT_DEVICE void evaluate(Batch& batch) const {
    FASTGAT_UNROLL
    for (Edge<T>& edge : batch) {
      if (!kPlain && job.is_wide) {
        if (edge.is_real) add_all_tiles(edge);
      } else {
        if (kV2 && lane.column < int(p.channels)) edge.score = add_score(0, att, own_x, edge.x, edge.feat);
        if (kDots && lane.column < int(p.width)) edge.dot = add_dot<T>(0, own_message, edge.message);
      }
    }
    if constexpr (kV2 || kDots) {
      sum_over_group(job.layout, [&](auto add_partner) {
        FASTGAT_UNROLL
        for (Edge<T>& edge : batch) {
          if constexpr (kV2) add_partner(edge.score);
          if constexpr (kDots) add_partner(edge.dot);
        }
      });
    }
    FASTGAT_UNROLL
    for (Edge<T>& edge : batch) {
      if constexpr (!kV2) edge.score = activation(z(edge, 0));
      if constexpr (!kPlain) edge.score += edge.bias, edge.dot += edge.d_attention;
    }
  }

  FASTGAT_DEVICE S add_score(S sum, const Wide<T>& weights, const Pack<T>& own, const Pack<T>& other,
                             const Pack<T>& feat) const {
    FASTGAT_UNROLL
    for (int i = 0; i < kPackSize<T>; ++i)
      sum = fma(weights[i], activation(sum_of(own[i], other[i], feat[i])), sum);
    return sum;
  }

  // Each tile of a wide head takes the products over the whole head, in one order, so that all agree.
  FASTGAT_DEVICE void add_all_tiles(Edge<T>& edge) const {
    constexpr int kTile = kWarp * kPackSize<T>;
    const int dst = dst_of(edge), src = src_of(edge);
    if constexpr (kV2) {
#pragma unroll 1
      for (int at = lane.column % kTile; at < int(p.channels); at += kTile) {
        const Pack<T> feat = p.in.edge_term ? pack(p.in.edge_term, p.channels, edge.id, at) : Pack<T>{};
        edge.score = add_score(edge.score, lane.att(p, at), pack(p.in.dst, p.channels, dst, at),
                               pack(p.in.src, p.channels, src, at), feat);
      }
    }
    // In GAT the dot leads only to what the first tile writes.
    if (kDots && (kV2 || lane.column < kTile)) {
#pragma unroll 1
      for (int at = lane.column % kTile; at < int(p.width); at += kTile) {
        edge.dot =
            add_dot<T>(edge.dot, pack(job.grads.out, p.width, dst, at), pack(p.in.value, p.width, src, at));
      }
    }
  }

  FASTGAT_DEVICE Pack<T> pack(const View& view, int64_t width, int64_t row, int at) const {
    return Pack<T>::load(lane.features(view, width, row, at));
  }
};

}  // namespace fastgat::cuda
