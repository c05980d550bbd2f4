// The work for edge_attr that no walk over a row can do: the gradients that are sums over heads or over all
// edges. They are found from the `EdgeNotes` that the walk over sources left, with d_e a score's gradient.
//
// For the dot product, with a the final weight (see `Projected` in fastgat/backends/interface.py):
//
//   d_attr[e, f] = sum_h d_e[e, h] query[dst, h, f] + a[e, h] d_sums[dst, h, f]
//
// For GATv2, with d_z[e, h, c] = d_e[e, h] att[h, c] slope(z[e, h, c]), which is never stored:
//
//   d_attr[e, f] = sum_hc d_z[e, h, c] key[h, c, f]        d_key[h, c, f] = sum_e d_z[e, h, c] attr[e, f]
#include "cuda/launch.cuh"

namespace fastgat::cuda {

// The features that a thread sums. More share the work of finding d_z, and leave more idle if F is small.
constexpr int kFeatures = 8;
// A share of d_key is a sum over at least this many edges, and all shares have at most this many threads.
// More shares fill a GPU better, and need more scratch.
constexpr int64_t kMinShareEdges = 64, kMaxShareThreads = 1 << 17;

// Calls f with a value of the sum type.
template <class F>
void with_sum_type(const Problem& p, F f) {
  p.dtype == DType::kFloat64 ? f(double{}) : f(float{});
}

template <class S>
__global__ void __launch_bounds__(kBlock)
    transpose_key(const GivenKey key, int64_t heads, int64_t channels, S* by_feature) {
  for (int64_t i = first_index(); i < key.features * heads * channels; i += index_step()) {
    const int64_t channel = i % channels, head = i / channels % heads, feature = i / channels / heads;
    const int64_t from = (head * key.channels + channel) * key.features + feature;
    by_feature[i] = channel < key.channels ? static_cast<const S*>(key.data)[from] : 0;
  }
}

Attention with_key_by_feature(Context& context, Attention call) {
  const Problem& p = call.problem;
  if (!call.key.features) return call;
  with_sum_type(p, [&](auto sum) {
    using S = decltype(sum);
    const int64_t size = call.key.features * p.heads * p.channels;
    const auto by_feature = static_cast<S*>(context.take(size * sizeof(S)));
    launch(context, flat_grid(context, size), transpose_key<S>, call.key, p.heads, p.channels, by_feature);
    call.key_by_feature = by_feature;
  });
  return call;
}

// The notes on one edge id of one sample.
template <class S>
struct Noted {
  const Job& job;
  int64_t sample, id;

  FASTGAT_DEVICE int64_t index() const { return sample * job.edge_ids() + id; }

  // Nothing was noted on the pairs of a dense graph that are no edges.
  FASTGAT_DEVICE bool is_edge() const {
    const Mask& mask = job.mask;
    if (!mask.words) return true;
    const int64_t dst = id / mask.columns, src = id - dst * mask.columns;
    return __ldg(mask.row(sample, dst) + src / 32) >> src % 32 & 1;
  }
  FASTGAT_DEVICE S of_head(const void* numbers, int head) const {
    return __ldg(static_cast<const S*>(numbers) + index() * job.problem.heads + head);
  }
  FASTGAT_DEVICE S slope(int head, int channel) const {
    const EdgeNotes& notes = job.notes;
    const int64_t packs = job.problem.channels >> notes.log_pack;
    const int signs =
        __ldg(notes.signs + (index() * job.problem.heads + head) * packs + (channel >> notes.log_pack));
    return job.constants(S{}).score.activation.slope(S(signs >> (channel & ((1 << notes.log_pack) - 1)) & 1));
  }
};

template <class S, bool kIsProjected>
__global__ void __launch_bounds__(kBlock, 1) attr_gradient(const Job job) {
  using Sums = Vector<S, kFeatures>;
  const Problem& p = job.problem;
  const int features = job.features();
  const int64_t tiles = divide_up(features, kFeatures), ids = job.edge_ids();
  for (int64_t i = first_index(); i < p.batch * ids * tiles; i += index_step()) {
    const int64_t index = i / tiles, sample = index / ids;
    const int first = (i - index * tiles) * kFeatures;
    const Noted<S> edge{job, sample, index - sample * ids};
    if (!edge.is_edge()) continue;
    Sums sums{};
    for (int head = 0; head < p.heads; ++head) {
      Sums by_score{};
      if constexpr (kIsProjected) {
        const int dst = __ldg(job.notes.targets + index);
        const auto of_target = [&](const View& view) {
          return Sums::load_part(view.row<S>(sample, dst) + head * view.head_stride, first, features);
        };
        by_score = of_target(p.projected.query);
        sums.add(of_target(p.projected.d_sums), edge.of_head(job.notes.weights, head));
      } else {
        for (int channel = 0; channel < job.key.channels; ++channel) {
          const S* key = static_cast<const S*>(job.key.data) + (head * job.key.channels + channel) * features;
          const S att = __ldg(static_cast<const S*>(p.in.att.data) + head * p.channels + channel);
          by_score.add(Sums::load_part(key, first, features), att * edge.slope(head, channel));
        }
      }
      sums.add(by_score, edge.of_head(job.notes.d_scores, head));
    }
    sums.store_part(job.grads.in.edge_attr.row<S>(sample, edge.id), first, features);
  }
}

// Fills shares [count, H, C, F], each from an equal range of the edges of all samples.
template <class S>
__global__ void __launch_bounds__(kBlock, 1) key_gradient(const Job job, S* shares, int64_t count) {
  using Sums = Vector<S, kFeatures>;
  const Problem& p = job.problem;
  const int features = job.features();
  const int64_t tiles = divide_up(features, kFeatures), ids = job.edge_ids(), edges = p.batch * ids;
  for (int64_t i = first_index(); i < count * p.heads * job.key.channels * tiles; i += index_step()) {
    const int64_t row = i / tiles, share = row / (p.heads * job.key.channels);
    const int first = i % tiles * kFeatures, channel = row % job.key.channels;
    const int head = row / job.key.channels % p.heads;
    const int64_t begin = edges * share / count, end = edges * (share + 1) / count;
    Noted<S> edge{job, ids ? begin / ids : 0, ids ? begin % ids : 0};
    Sums sums{};
#pragma unroll 2
    for (int64_t left = end - begin; left > 0; --left) {
      if (edge.is_edge()) {
        sums.add(Sums::load_part(p.in.edge_attr.row<S>(edge.sample, edge.id), first, features),
                 edge.of_head(job.notes.d_scores, head) * edge.slope(head, channel));
      }
      if (++edge.id == ids) ++edge.sample, edge.id = 0;
    }
    sums.scale(__ldg(static_cast<const S*>(p.in.att.data) + head * p.channels + channel));
    sums.store_part(shares + row * features, first, features);
  }
}

EdgeNotes take_notes(Context& context, const Job& job) {
  const Problem& p = job.problem;
  EdgeNotes notes{};
  if (!job.features() || !(job.grads.in.edge_attr || job.key.gradient)) return notes;
  const int64_t edges = p.batch * job.edge_ids(), bytes = p.dtype == DType::kFloat64 ? 8 : 4;
  notes.d_scores = context.take(edges * p.heads * bytes);
  if (p.projected.features) {
    notes.weights = context.take(edges * p.heads * bytes);
    notes.targets = static_cast<int32_t*>(context.take(edges * sizeof(int32_t)));
  } else {
    while ((1 << notes.log_pack) < pack_size(p.dtype)) ++notes.log_pack;
    notes.signs = static_cast<uint8_t*>(context.take(edges * p.heads * (p.channels >> notes.log_pack)));
  }
  return notes;
}

void feature_gradients(Context& context, const Job& job) {
  const Problem& p = job.problem;
  const int64_t tiles = divide_up(job.features(), kFeatures), edges = p.batch * job.edge_ids();
  if (!tiles) return;
  with_sum_type(p, [&](auto sum) {
    using S = decltype(sum);
    if (job.grads.in.edge_attr) {
      const auto kernel = p.projected.features ? attr_gradient<S, true> : attr_gradient<S, false>;
      launch(context, flat_grid(context, edges * tiles), kernel, job);
    }
    if (!job.key.gradient) return;
    const int64_t rows = p.heads * job.key.channels, size = rows * job.features();
    const int64_t count =
        std::max<int64_t>(1, std::min(edges / kMinShareEdges, kMaxShareThreads / (rows * tiles)));
    const auto shares = static_cast<S*>(context.take(count * size * sizeof(S)));
    launch(context, flat_grid(context, count * rows * tiles), key_gradient<S>, job, shares, count);
    add_shares(context, shares, count, size, static_cast<S*>(job.key.gradient));
  });
}

}  // namespace fastgat::cuda
