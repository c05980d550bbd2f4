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
#include "cuda/traverse.cuh"

namespace fastgat::cuda {

template <class T, bool kV2>
struct TargetState {
  using S = Sum<T>;
  static constexpr int kSize = kV2 ? kPackSize<T> : 1;
  S delta;
  Vector<S, kSize> mass_above, delta_above;

  FASTGAT_DEVICE static TargetState empty() { return {}; }

  FASTGAT_DEVICE void merge(const TargetState& other) {
    delta += other.delta;
    mass_above.add(other.mass_above);
    delta_above.add(other.delta_above);
  }

  FASTGAT_DEVICE void finish(const Job& job, const Lane<T>& lane, int row) const {
    const Problem& p = job.problem;
    Vector<S, kSize> d_dst = delta_above;
    d_dst.add(mass_above, -delta);
    const Activation<S>& slopes = job.constants(S{}).activation;
    d_dst.scale(slopes.above - slopes.below);
    if constexpr (kV2) {
      d_dst.multiply(lane.att(p, lane.column));
      lane.store(job.grads.in.dst, p.channels, row, d_dst);
    }
    if (!lane.is_leader()) return;
    const S score = kV2 ? 0 : __ldg(lane.scalar(p.in.dst, row));
    const Target<S> target{
        {score, __ldg(lane.stat(p.stats, row, 0)), __ldg(lane.stat(p.stats, row, 1)), delta}};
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
    FASTGAT_UNROLL
    for (const auto& edge : batch) {
      const S weight = edge.is_real ? softmax(edge.score) : 0;
      const S share = edge.is_real ? weight * edges.weighted(edge, edge.dot * edge.keep) : 0;
      state.delta += share;
      FASTGAT_UNROLL
      for (int i = 0; i < State::kSize; ++i) {
        if (edges.z(edge, i) > 0) state.mass_above[i] += weight, state.delta_above[i] += share;
      }
    }
  }
};

void* backward_targets(const Context& context, const Problem& p, const Gradients& grads) {
  Job job = make_job(p, p.channels);
  job.grads = grads;
  const dim3 grid = share_out(context, job.layout, job.probes + p.by_dst.count, p.batch);
  with_variant<Walk::kTargets>(job, [&](auto v) {
    using Pass = Targets<decltype(v)>;
    job.targets = context.scratch(p.batch * p.by_dst.count * p.heads * sizeof(Target<typename Pass::S>));
    run_pass<Pass>(context, job, grid);
  });
  return job.targets;
}

}  // namespace fastgat::cuda
