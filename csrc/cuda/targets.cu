// The first pass of backward, over targets. With P the softmax and k dropout's factor times edge_weight:
//
//   g_ij = k_ij (<d_out_i, value_j> + d_attention_ij)    delta_i = sum_j P_ij g_ij
//   d_e_ij = P_ij (g_ij - delta_i)
//
// In each channel, with b_ij the score's `by_dst`, the target's gradient is
//
//   d_dst_i = factor (sum_j b_ij P_ij g_ij - delta_i sum_j b_ij P_ij)
//
// So delta and these two sums come from one walk, with no scratch per edge. A row's d_e add up to zero, so a
// constant may be taken from b. For an activated score that leaves slope_above - slope_below on the edges
// with z > 0, whose sum is written sum+ below, and 0 on the others.
// The dot product's `Projected::d_query` has the same form, with b_ij = edge_attr_ij.
//
// The walk sums g_ij - pivot_i in place of g_ij, where the pivot is the delta of the edges so far. The sums
// then stay small, and delta is the pivot plus a small correction, rounded once. Sums of g itself would err
// to one side in a row where one edge has most of the weight, and those errors would add up in the gradient
// of a source that dominates thousands of rows.
//
// In a plain call of GAT the sums are linear in d_out_i. So forward can save two rows for each target, and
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

template <class T, class Score, bool kTakesProjected = false>
struct TargetState {
  using S = Sum<T>;
  // This thread has a b for each of its channels, and then for each of its columns of a projected edge_attr.
  static constexpr int kChannels = PerChannel<T, Score>::kSize, kFeatures = kTakesProjected * kPackSize<T>;
  using Sloped = Vector<S, kChannels + kFeatures>;
  S pivot;
  Compensated<S> mass, shares;        // the sums of P and of P (g - pivot)
  Sloped sloped_mass, sloped_shares;  // the same sums, with each term times b

  FASTGAT_DEVICE static TargetState empty() { return {}; }

  FASTGAT_DEVICE void add_sloped(int i, S slope, S weight, S share) {
    sloped_mass[i] = fma(slope, weight, sloped_mass[i]);
    sloped_shares[i] = fma(slope, share, sloped_shares[i]);
  }

  FASTGAT_DEVICE void move_pivot(S to) {
    shares.add(mass.sum * (pivot - to));
    sloped_shares.add(sloped_mass, pivot - to);
    pivot = to;
  }

  // Moves the pivot to where delta will be once edges with these sums of P and of P g have been added.
  FASTGAT_DEVICE void centre(S more_mass, S more_shares) {
    const S total = mass.sum + more_mass;
    move_pivot(fma(mass.sum, pivot, more_shares) / (total == 0 ? 1 : total));
  }

  FASTGAT_DEVICE void merge(TargetState other) {
    centre(other.mass.sum, other.mass.sum * other.pivot);
    other.move_pivot(pivot);
    mass.merge(other.mass);
    shares.merge(other.shares);
    sloped_mass.add(other.sloped_mass);
    sloped_shares.add(other.sloped_shares);
  }

  FASTGAT_DEVICE void finish(const Job& job, const Place<T>& place, int row) const {
    const Problem& p = job.problem;
    // Forward's sum was rounded at each edge, so P adds up to 1 + eps, and all d_e of the row would be off
    // together. d_att would collect that from every row, so the sum that this walk found is divided out.
    const S total = mass.sum == 0 ? 1 : mass.sum, past_pivot = shares.sum / total;
    Sloped sums = sloped_shares;
    sums.add(sloped_mass, -past_pivot);
    if constexpr (kTakesProjected) {
      place.store_projected(p, p.projected.d_query, row, sums.template slice<kChannels, kFeatures>());
    }
    PerChannel<T, Score> d_dst{sums.template slice<0, kChannels>()};
    const Activation<S>& slopes = job.constants(S{}).score.activation;
    if constexpr (Score::kIsActivated) d_dst.scale(slopes.above - slopes.below);
    d_dst.store_gradient(job, place, job.grads.in.dst, row);
    if (!place.is_leader()) return;
    const S dst = Score::kHasChannels ? 0 : __ldg(place.scalar(p.in.dst, row)), delta = pivot + past_pivot;
    const Target<S> target{
        {dst, __ldg(place.stat(p.stats, row, 0)), __ldg(place.stat(p.stats, row, 1)) / total, delta}};
    target.store(place.target(job, row));
  }
};

template <class V>
struct Targets : PassBase<typename V::T, Walk::kTargets> {
  using S = Sum<typename V::T>;
  using Walker = Edges<V, Walk::kTargets>;
  using Score = typename V::Score;
  using State = TargetState<typename V::T, Score, V::kTakesProjected>;
  static constexpr int kMaxRegisters =
      V::kTakesKey ? registers_or(true, 168)
                   : registers_or(V::kLean && !Score::kIsActivated && sizeof(typename V::T) == 4, 96);
  State state;
  SavedSoftmax<typename V::T> softmax;

  // This pass does not read the transposed mask. Making it here spares backward a launch.
  FASTGAT_DEVICE void begin_thread(const Job& job) {
    if constexpr (!V::kLean) transpose_bits(job.mask, job.transposition);
  }

  FASTGAT_DEVICE void begin_item(const Walker& edges) { softmax.load(edges.p, edges.place, edges.span); }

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
      for (int i = 0; i < State::kChannels; ++i) {
        const Channel<S> channel = edges.channel(edge, i);
        if constexpr (Score::kIsActivated) {
          if (channel.z > 0) state.sloped_mass[i] += weight, state.sloped_shares[i] += share;
        } else if (edge.is_real) {
          state.add_sloped(i, Score::by_dst(edges.constants, channel), weight, share);
          if constexpr (V::kTakesProjected)
            state.add_sloped(State::kChannels + i, edge.feat[i], weight, share);
        }
      }
    }
    state.mass.add(mass), state.shares.add(shares);
  }
};

// The pass without a walk, from the two rows that forward saved.
template <class T, class Score>
__global__ void __launch_bounds__(kBlock) targets_from_sums(const Job job) {
  using S = Sum<T>;
  const Problem& p = job.problem;
  const Layout& layout = job.layout;
  Place<T> place(layout);
  // All threads run these loops equally often: one without a row must still take part in the shuffles.
  for (place.sample = blockIdx.y; place.sample < p.batch; place.sample += gridDim.y) {
    for (int64_t first = 0; first < layout.items; first += layout.workers) {
      const int64_t row = first + place.worker;
      const bool has_row = place.worker < layout.workers && row < layout.items;
      auto state = TargetState<T, Score>::empty();
      state.mass.sum = 1;
      S &delta = state.pivot, &sloped_shares = state.sloped_shares[0];
      if (has_row && place.column < int(p.width)) {
        const Pack<T> d_out = place.load(job.grads.out, p.width, row, true);
        const auto out = Wide<T>::load(place.sums(job.problem, row, 0)),
                   centred = Wide<T>::load(place.sums(job.problem, row, 1));
        // An empty row has zero gradients whatever its d_out.
        if (__ldg(place.stat(p.stats, row, 1)) != 0) {
          delta = add_dot<T>(S{}, d_out, out), sloped_shares = add_dot<T>(S{}, d_out, centred);
        }
      }
      sum_over_group(layout, [&](auto add_partner) { add_partner(delta), add_partner(sloped_shares); });
      if (has_row) state.finish(job, place, row);
    }
  }
}

Handover backward_targets(Context& context, const Attention& call, const Gradients& grads) {
  const Problem& p = call.problem;
  Job job = make_job(call, std::max(p.channels, p.projected.features));
  job.grads = grads;
  job.transposition = take_transposition(context, call.mask, p.batch);
  const dim3 grid = p.sums ? share_out(context, job.layout, p.by_dst.count, p.batch)
                           : share_out_rows(context, job, job.problem.by_dst);
  with_variant<Walk::kTargets>(job, [&](auto v) {
    using V = decltype(v);
    job.targets = context.take(p.batch * p.by_dst.count * p.heads * sizeof(Target<Sum<typename V::T>>));
    if constexpr (V::kCanSaveSums) {
      if (p.sums) return launch(context, grid, targets_from_sums<typename V::T, typename V::Score>, job);
    }
    run_pass<Targets<V>>(context, job, grid);
  });
  return {job.targets, job.transposition.mask};
}

}  // namespace fastgat::cuda
