// The first pass of backward, over targets. With P the softmax and k dropout's factor times edge_weight:
//
//   g_ij = k_ij (<d_out_i, value_j> + d_attention_ij)    delta_i = sum_j P_ij g_ij
//   d_e_ij = P_ij (g_ij - delta_i)
//
// A row's d_e add up to zero, so the gradient of its score needs only the edges with z > 0:
//
//   d_dst_i = (slope_above - slope_below) (sum+ P_ij g_ij - delta_i sum+ P_ij)
//
// GATv2 has that in each channel, times att. All three sums come from one walk, with no scratch per edge.
//
// They are sums of g_ij - pivot_i, where the pivot is the delta of the edges so far. So they stay small, and
// delta is the pivot plus a little, rounded once. Sums of g itself err to one side in a row where one edge
// has most of the weight, which adds up in the gradient of a source that dominates thousands of rows.
//
// In GAT without edge terms they are linear in d_out_i. So forward can save two rows for each target, and
// this pass is then two dot products for each target, with no walk:
//
//   delta_i = <d_out_i, out_i>
//   d_dst_i = (slope_above - slope_below) <d_out_i, sum+ P_ij k_ij value_j - out_i sum+ P_ij>
#include "cuda/traverse.cuh"

namespace fastgat::cuda {

// Kahan's sum, whose error does not grow with the number of terms.
template <class S>
struct Compensated {
  S sum, excess;

  FASTGAT_DEVICE void add(S term) {
    const S corrected = term - excess, next = sum + corrected;
    excess = (next - sum) - corrected;
    sum = next;
  }
  FASTGAT_DEVICE void merge(const Compensated& other) { add(other.sum - other.excess); }
};

template <class T, bool kV2>
struct TargetState {
  using S = Sum<T>;
  static constexpr int kSize = kV2 ? kPackSize<T> : 1;
  S pivot;
  Compensated<S> mass, shares;  // the sums of P and of P (g - pivot)
  Vector<S, kSize> mass_above, delta_above;

  FASTGAT_DEVICE static TargetState empty() { return {}; }

  FASTGAT_DEVICE void move_pivot(S to) {
    shares.add(mass.sum * (pivot - to));
    delta_above.add(mass_above, pivot - to);
    pivot = to;
  }

  // Before edges with these sums of P and of P g are added.
  FASTGAT_DEVICE void centre(S more_mass, S more_shares) {
    const S total = mass.sum + more_mass;
    move_pivot(fma(mass.sum, pivot, more_shares) / (total == 0 ? 1 : total));
  }

  FASTGAT_DEVICE void merge(TargetState other) {
    centre(other.mass.sum, other.mass.sum * other.pivot);
    other.move_pivot(pivot);
    mass.merge(other.mass);
    shares.merge(other.shares);
    mass_above.add(other.mass_above);
    delta_above.add(other.delta_above);
  }

  FASTGAT_DEVICE void finish(const Job& job, const Lane<T>& lane, int row) const {
    const Problem& p = job.problem;
    // Forward's sum was rounded at each edge, so P adds up to 1 + eps, and all d_e of the row would be off
    // together. d_att would collect that from every row, so the sum that this walk found is divided out.
    const S total = mass.sum == 0 ? 1 : mass.sum, past_pivot = shares.sum / total;
    Vector<S, kSize> d_dst = delta_above;
    d_dst.add(mass_above, -past_pivot);
    const Activation<S>& slopes = job.constants(S{}).activation;
    d_dst.scale(slopes.above - slopes.below);
    if constexpr (kV2) {
      d_dst.multiply(lane.att(p, lane.column));
      lane.store(job.grads.in.dst, p.channels, row, d_dst);
    }
    if (!lane.is_leader()) return;
    const S score = kV2 ? 0 : __ldg(lane.scalar(p.in.dst, row)), delta = pivot + past_pivot;
    const Target<S> target{
        {score, __ldg(lane.stat(p.stats, row, 0)), __ldg(lane.stat(p.stats, row, 1)) / total, delta}};
    target.store(lane.target(job, row));
    if constexpr (!kV2) *lane.scalar(job.grads.in.dst, row) = d_dst[0];
  }
};

template <class V>
struct Targets : PassBase<typename V::T, Walk::kTargets> {
  using S = Sum<typename V::T>;
  using Walker = Edges<V, Walk::kTargets>;
  using State = TargetState<typename V::T, V::kV2>;
  State state;
  SavedSoftmax<typename V::T> softmax;

  FASTGAT_DEVICE void begin_item(const Walker& edges) { softmax.load(edges.p, edges.lane, edges.span); }

  FASTGAT_DEVICE void visit(const Walker& edges, const typename Walker::Batch& batch) {
    // A thread that idles along adds nothing, so that its bits do not depend on the rest of its warp.
    if (!batch[0].is_real) return;
    S weights[Walker::kCount], gs[Walker::kCount], mass = 0, uncentred = 0, shares = 0;
    FASTGAT_UNROLL
    for (int k = 0; k < Walker::kCount; ++k) {
      const auto& edge = batch[k];
      weights[k] = edge.is_real ? softmax(edge.score) : 0;
      gs[k] = edge.is_real ? edges.weighted(edge, edge.dot * edge.keep) : 0;
      mass += weights[k], uncentred = fma(weights[k], gs[k], uncentred);
    }
    state.centre(mass, uncentred);
    FASTGAT_UNROLL
    for (int k = 0; k < Walker::kCount; ++k) {
      const auto& edge = batch[k];
      const S weight = weights[k], share = weight * (gs[k] - state.pivot);
      shares += share;
      FASTGAT_UNROLL
      for (int i = 0; i < State::kSize; ++i) {
        if (edges.z(edge, i) > 0) state.mass_above[i] += weight, state.delta_above[i] += share;
      }
    }
    state.mass.add(mass), state.shares.add(shares);
  }
};

template <class T>
__global__ void __launch_bounds__(kBlock) targets_from_sums(const Job job) {
  using S = Sum<T>;
  const Problem& p = job.problem;
  const Layout& layout = job.layout;
  Lane<T> lane(layout);
  // These bounds are the same in all threads: one without a row still takes part in the shuffles.
  for (lane.sample = blockIdx.y; lane.sample < p.batch; lane.sample += gridDim.y) {
    for (int64_t first = 0; first < layout.items; first += layout.workers) {
      const int64_t row = first + lane.worker;
      const bool has_row = lane.worker < layout.workers && row < layout.items;
      auto state = TargetState<T, false>::empty();
      state.mass.sum = 1;
      S &delta = state.pivot, &delta_above = state.delta_above[0];
      if (has_row && lane.column < int(p.width)) {
        const Pack<T> d_out = lane.load(job.grads.out, p.width, row, true);
        const auto out = Wide<T>::load(lane.sums(job.problem, row, 0)),
                   centred = Wide<T>::load(lane.sums(job.problem, row, 1));
        // An empty row has zero gradients whatever its d_out.
        if (__ldg(lane.stat(p.stats, row, 1)) != 0) {
          delta = add_dot<T>(S{}, d_out, out), delta_above = add_dot<T>(S{}, d_out, centred);
        }
      }
      sum_over_group(layout, [&](auto add_partner) { add_partner(delta), add_partner(delta_above); });
      if (has_row) state.finish(job, lane, row);
    }
  }
}

void* backward_targets(Context& context, const Problem& p, const Gradients& grads) {
  Job job = make_job(p, p.channels);
  job.grads = grads;
  const dim3 grid = share_out(context, job.layout, p.sums ? p.by_dst.count : items_of(p.by_dst), p.batch);
  with_variant<Walk::kTargets>(job, [&](auto v) {
    using V = decltype(v);
    job.targets = context.take(p.batch * p.by_dst.count * p.heads * sizeof(Target<Sum<typename V::T>>));
    if constexpr (V::kPlain && !V::kV2) {
      if (p.sums) return launch(context, grid, targets_from_sums<typename V::T>, job);
    }
    run_pass<Targets<V>>(context, job, grid);
  });
  return job.targets;
}

}  // namespace fastgat::cuda
