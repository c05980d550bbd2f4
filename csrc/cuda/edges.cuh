// The walker that the passes of attention share: it loads a batch of edges with their neighbours' features,
// and computes their scores. traverse.cuh drives it.
#pragma once

#include "common/dropout.h"
#include "cuda/rows.cuh"

namespace fastgat::cuda {

// What a kernel is compiled for. A lean one saves registers by leaving out what most calls do not need:
// masks, edge terms and features, a gradient of the attention, sums over a head wider than a warp and, if the
// score has kSrcIsValue, a value that differs from src. `with_variant` picks it.
template <class Stored, class Policy, bool kIsLean, bool kIsProjected = false>
struct Variant {
  using T = Stored;
  using Score = Policy;
  static constexpr bool kLean = kIsLean;
  static constexpr bool kSrcIsValue = kLean && Score::kSrcIsValue;
  // A linear score takes edge_attr as `Projected`. That needs about 40 more registers, and so has a variant
  // of its own. GATv2 takes it times edge_key, inside the activation.
  static constexpr bool kTakesProjected = kIsProjected;
  static constexpr bool kTakesKey = !kLean && Score::kHasChannels && Score::kIsActivated;
  // Whether forward can save the sums that spare backward a walk: see targets.cu.
  static constexpr bool kCanSaveSums = kLean && Score::kIsActivated && !Score::kHasChannels;
};

// A number for each of a head's channels that one thread holds.
template <class T, class Score>
struct PerChannel : Vector<Sum<T>, Score::kHasChannels ? kPackSize<T> : 1> {
  static constexpr int kSize = Score::kHasChannels ? kPackSize<T> : 1;

  // Writes them, times the score's `factor`, as one row of the gradient of src, dst or edge_term.
  FASTGAT_DEVICE void store_gradient(const Job& job, const Place<T>& place, const View& view,
                                     int64_t row) const {
    Wide<T> att{};
    if constexpr (Score::kHasAtt) att = place.att(job.problem, place.column);
    Vector<Sum<T>, kSize> gradient;
    FASTGAT_UNROLL
    for (int i = 0; i < kSize; ++i)
      gradient[i] = (*this)[i] * Score::factor(job.constants(Sum<T>{}).score, att[i]);
    if constexpr (Score::kHasChannels) {
      place.store(view, job.problem.channels, row, gradient);
    } else if (place.is_leader()) {
      *place.scalar(view, row) = gradient[0];
    }
  }
};

enum class Walk { kWeights, kForward, kTargets, kSources };

// A walk fills only the fields that its pass reads. The compiler drops the others, so they cost no registers.
template <class T>
struct Edge {
  using S = Sum<T>;
  bool is_real;  // past a row's end it is false, and the other fields hold node 0's data, perhaps NaN
  int neighbor;
  int64_t id;
  Pack<T> message;  // the neighbour's value or, on a walk over sources, its d_out
  Pack<T> x;        // for a score with channels: the neighbour's src or dst
  Wide<T> feat;     // this thread's columns of GATv2's edge term, or of the dot product's edge_attr
  S other, term;    // for a score without channels: the neighbour's src or dst, and edge_term
  bool is_level;    // whether the mask makes this edge's score 0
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

  FASTGAT_DEVICE void load(const Problem& p, const Place<T>& place, const Span& span) {
    shift = span.is_real() ? __ldg(place.stat(p.stats, span.row, 0)) : 0;
    inverse_sum = span.is_real() ? __ldg(place.stat(p.stats, span.row, 1)) : 0;
  }
  FASTGAT_DEVICE Sum<T> operator()(Sum<T> score) const { return exp(score - shift) * inverse_sum; }
};

template <class V, Walk kWalk>
struct Edges : Slots<V::kLean ? Form::kLists : Form::kBoth> {
  using Base = Slots<V::kLean ? Form::kLists : Form::kBoth>;
  using Base::span;
  using T = typename V::T;
  using S = Sum<T>;
  using Score = typename V::Score;
  static constexpr bool kHasChannels = Score::kHasChannels, kLean = V::kLean;
  static constexpr bool kSources = kWalk == Walk::kSources, kDots = kSources || kWalk == Walk::kTargets;
  // Whether one load serves as an Edge's `x` and `message`. On a walk over sources they are dst and d_out,
  // which always differ.
  static constexpr bool kXIsMessage = V::kSrcIsValue && !kSources;
  // An edge with terms or with two packs takes twice the registers, so a batch holds half as many.
  static constexpr int kCount = kLean && (!kHasChannels || kXIsMessage) ? kInFlight : kInFlight / 2;
  static constexpr int kTile = kWarp * kPackSize<T>;  // columns
  using Batch = Edge<T>[kCount];

  const Job& job;
  const Problem& p;
  const Place<T>& place;
  const ScoreConstants<S> constants;
  const Column<T> messages, xs;  // of the neighbours
  const Column<S> scores;  // the neighbours' src without channels or, on a walk over sources, their Target
  S own_score = 0;
  Pack<T> own_x{}, own_message{};
  Wide<T> att{};
  uint32_t salt = 0;

  FASTGAT_DEVICE Edges(const Job& job, const Place<T>& place, const Span& span)
      : Base(job, kSources ? job.problem.by_src : job.problem.by_dst, place.sample, span),
        job(job),
        p(job.problem),
        place(place),
        constants(job.constants(S{}).score),
        messages(place.packs(kSources ? job.grads.out : p.in.value, p.width)),
        xs(kHasChannels ? place.packs(kSources ? p.in.dst : p.in.src, p.channels) : messages),
        scores(kSources       ? place.target(job, 0)
               : kHasChannels ? nullptr
                              : place.scalar(p.in.src, 0),
               kSources ? 4 * p.heads : p.in.src.row_stride) {
    const View& own = kSources ? p.in.src : p.in.dst;
    if constexpr (kHasChannels) {
      own_x = place.load(own, p.channels, span.row, span.is_real());
      if constexpr (Score::kHasAtt) att = place.att(p, place.column);
    } else if (span.is_real()) {
      own_score = __ldg(place.scalar(own, span.row));
    }
    if constexpr (kSources && V::kSrcIsValue) {
      own_message = own_x;
    } else if constexpr (kDots) {
      own_message = place.load(kSources ? p.in.value : job.grads.out, p.width, span.row, span.is_real());
    }
    if (p.dropout.seed) salt = dropout_salt<uint32_t>(__ldg(p.dropout.seed), place.sample, place.head);
  }

  // The i-th of this thread's channels. A score without channels counts as having one.
  FASTGAT_DEVICE Channel<S> channel(const Edge<T>& edge, int i) const {
    if (edge.is_level) return {0, 0};
    const S own = kHasChannels ? own_x[i] : own_score, other = kHasChannels ? edge.x[i] : edge.other;
    return channel_of(kSources ? other : own, kSources ? own : other,
                      kHasChannels ? edge.feat[i] : edge.term);
  }
  FASTGAT_DEVICE S weighted(const Edge<T>& edge, S x) const { return kLean ? x : x * edge.weight; }

  // Starts an edge's loads and uses none of them, because waiting for one would delay those of the next edge.
  FASTGAT_DEVICE Edge<T> gather(int position, int neighbor) const {
    Edge<T> edge{};
    edge.is_real = position < span.count;
    edge.neighbor = neighbor;
    edge.keep = 1;
    if constexpr (kHasChannels) edge.x = Pack<T>::load(xs[neighbor]);
    if constexpr (kXIsMessage) {
      edge.message = edge.x;
    } else if constexpr (kWalk != Walk::kWeights) {
      edge.message = Pack<T>::load(messages[neighbor]);
    }
    if constexpr (kSources) {
      edge.target = Target<S>::load(scores[neighbor]);
      edge.other = edge.target[kDst];
    } else if constexpr (!kHasChannels) {
      edge.other = __ldg(scores[neighbor]);
    }
    return edge;
  }

  FASTGAT_DEVICE void complete(int first, Batch& batch) const { identify(first, batch), evaluate(batch); }

 private:
  FASTGAT_DEVICE int dst_of(const Edge<T>& edge) const { return kSources ? edge.neighbor : span.row; }
  FASTGAT_DEVICE int src_of(const Edge<T>& edge) const { return kSources ? span.row : edge.neighbor; }
  FASTGAT_DEVICE const S* attr_of(const Edge<T>& edge) const {
    return p.in.edge_attr.template row<S>(place.sample, edge.id);
  }

  FASTGAT_DEVICE static Channel<S> channel_of(S dst, S src, S term) {
    return kLean ? Channel<S>(dst, src) : Channel<S>(dst, src, term);
  }

  FASTGAT_DEVICE S edge_scalar(const View& view, const Edge<T>& edge, S absent) const {
    return view && edge.is_real ? __ldg(place.scalar(view, edge.id)) : absent;
  }

  // Finds the edges' ids, and from them their terms and dropout. Its first branch also keeps the loads of
  // `gather` together: in straight code, nvcc would move each edge's loads down to their first use.
  FASTGAT_DEVICE void identify(int first, Batch& batch) const {
    if (kLean && !p.dropout.seed) return;
    int listed[kCount] = {};
    this->listed_ids(first, listed);
    FASTGAT_UNROLL
    for (int k = 0; k < kCount; ++k) {
      Edge<T>& edge = batch[k];
      edge.id = !kLean && p.is_dense ? dst_of(edge) * p.by_src.count + src_of(edge) : uint32_t(listed[k]);
      if constexpr (!kLean) gather_terms(edge);
      if (!p.dropout.seed) continue;
      const bool is_kept = dropout_hash(salt, dropout_word(edge.id)) >= p.dropout.threshold;
      edge.keep = is_kept ? job.constants(S{}).dropout_scale : 0;
    }
    if constexpr (V::kTakesKey) add_keyed_features<kCount>(batch, place.column);
  }

  FASTGAT_DEVICE void gather_terms(Edge<T>& edge) const {
    if constexpr (Score::kIsActivated && kHasChannels) {
      edge.feat = widened(place.load(p.in.edge_term, p.channels, edge.id, p.in.edge_term && edge.is_real));
    } else if constexpr (Score::kIsActivated) {
      edge.term = edge_scalar(p.in.edge_term, edge, 0);
      const int64_t target = (job.mask.is_shared ? 0 : place.sample * p.by_dst.count) + dst_of(edge);
      edge.is_level = job.mask.is_level && edge.is_real && __ldg(job.mask.is_level + target);
    }
    edge.bias = edge_scalar(p.in.edge_bias, edge, 0);
    edge.weight = edge_scalar(p.in.edge_weight, edge, 1);
    if constexpr (kDots) edge.d_attention = edge_scalar(job.grads.attention, edge, 0);
  }

  // Adds edge_key times edge_attr to the edges' `feat`, which holds the pack of channels that begins at `at`.
  template <int kEdges>
  FASTGAT_DEVICE void add_keyed_features(Edge<T>* edges, int at) const {
    if (!job.key.features || at >= int(p.channels)) return;
    const S* key = static_cast<const S*>(job.key_by_feature) + (place.head * p.channels + at);
#pragma unroll 2
    for (int f = 0; f < int(job.key.features); ++f, key += p.heads * p.channels) {
      const auto weights = Wide<T>::load(key);
      FASTGAT_UNROLL
      for (int k = 0; k < kEdges; ++k) {
        edges[k].feat.add(weights, edges[k].is_real ? __ldg(attr_of(edges[k]) + f) : 0);
      }
    }
  }

  // Adds <query, edge_attr> to the edges' bias, and this thread's part of <d_sums, edge_attr> to their dot.
  FASTGAT_DEVICE void add_projected_features(Batch& batch) const {
    const int features = p.projected.features;
    S shares[kCount] = {};
#pragma unroll 1
    for (int at = place.column % kTile; at < features; at += kTile) {
      FASTGAT_UNROLL
      for (int k = 0; k < kCount; ++k) {
        Edge<T>& edge = batch[k];
        if (!edge.is_real) continue;
        const auto of_target = [&](const View& view) {
          return Wide<T>::load_part(place.scalar(view, dst_of(edge)), at, features);
        };
        const auto attr = Wide<T>::load_part(attr_of(edge), at, features);
        shares[k] = add_dot<T>(shares[k], of_target(p.projected.query), attr);
        if constexpr (kDots) edge.dot = add_dot<T>(edge.dot, of_target(p.projected.d_sums), attr);
        if (at == place.column) edge.feat = attr;
      }
    }
    sum_over_group(job.layout, [&](auto add_partner) {
      FASTGAT_UNROLL
      for (S& share : shares) add_partner(share);
    });
    FASTGAT_UNROLL
    for (int k = 0; k < kCount; ++k) batch[k].bias += shares[k];
  }

  FASTGAT_DEVICE void evaluate(Batch& batch) const {
    FASTGAT_UNROLL
    for (Edge<T>& edge : batch) {
      if (!kLean && job.head_exceeds_warp) {
        if (edge.is_real) add_all_tiles(edge);
      } else {
        if (kHasChannels && place.column < int(p.channels)) {
          edge.score = add_score(0, att, kSources ? edge.x : own_x, kSources ? own_x : edge.x, edge.feat);
        }
        if (kDots && place.column < int(p.width)) edge.dot = add_dot<T>(0, own_message, edge.message);
      }
    }
    if constexpr (V::kTakesProjected) add_projected_features(batch);
    if constexpr (kHasChannels || kDots) {
      sum_over_group(job.layout, [&](auto add_partner) {
        FASTGAT_UNROLL
        for (Edge<T>& edge : batch) {
          if constexpr (kHasChannels) add_partner(edge.score);
          if constexpr (kDots) add_partner(edge.dot);
        }
      });
    }
    FASTGAT_UNROLL
    for (Edge<T>& edge : batch) {
      if constexpr (!kHasChannels) {
        const Summand<S> only = Score::summand(constants, channel(edge, 0), S{});
        edge.score = only.left * only.right;
      }
      edge.score = Score::scaled(constants, edge.score);
      if constexpr (!kLean) edge.score += edge.bias, edge.dot += edge.d_attention;
    }
  }

  FASTGAT_DEVICE S add_score(S sum, const Wide<T>& weights, const Pack<T>& dst, const Pack<T>& src,
                             const Wide<T>& feat) const {
    FASTGAT_UNROLL
    for (int i = 0; i < kPackSize<T>; ++i) {
      const Summand<S> next = Score::summand(constants, channel_of(dst[i], src[i], feat[i]), weights[i]);
      sum = fma(next.left, next.right, sum);
    }
    return sum;
  }

  // For a head that exceeds a warp. Its tiles cannot shuffle with each other, so each sums the score and the
  // dot over the whole head. They do so in one order, and so get the same bits.
  FASTGAT_DEVICE void add_all_tiles(Edge<T>& edge) const {
    const int dst = dst_of(edge), src = src_of(edge);
    if constexpr (kHasChannels) {
#pragma unroll 1
      for (int at = place.column % kTile; at < int(p.channels); at += kTile) {
        Edge<T> tile = edge;
        if constexpr (V::kTakesKey) {
          tile.feat = p.in.edge_term ? widened(pack(p.in.edge_term, p.channels, edge.id, at)) : Wide<T>{};
          add_keyed_features<1>(&tile, at);
        }
        edge.score =
            add_score(edge.score, Score::kHasAtt ? place.att(p, at) : Wide<T>{},
                      pack(p.in.dst, p.channels, dst, at), pack(p.in.src, p.channels, src, at), tile.feat);
      }
    }
    // The dot enters only the score's gradients. Without channels these are one number, which the first tile
    // writes, so the other tiles skip it.
    if (kDots && (kHasChannels || place.column < kTile)) {
#pragma unroll 1
      for (int at = place.column % kTile; at < int(p.width); at += kTile) {
        edge.dot =
            add_dot<T>(edge.dot, pack(job.grads.out, p.width, dst, at), pack(p.in.value, p.width, src, at));
      }
    }
  }

  FASTGAT_DEVICE Pack<T> pack(const View& view, int64_t width, int64_t row, int at) const {
    return Pack<T>::load(place.features(view, width, row, at));
  }
};

}  // namespace fastgat::cuda
