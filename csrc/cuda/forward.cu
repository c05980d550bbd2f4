// The output, by an online softmax: each neighbour is read once.
#include "common/softmax.h"
#include "cuda/traverse.cuh"

namespace fastgat::cuda {

template <class T>
struct ForwardState {
  using S = Sum<T>;
  Softmax<S> softmax;
  Wide<T> out;  // times softmax.sum

  FASTGAT_DEVICE static ForwardState empty() { return {Softmax<S>::empty(), {}}; }

  // Moves the sums to the shift that `largest` calls for.
  FASTGAT_DEVICE void raise_max(S largest) {
    const S before = softmax.max;
    softmax.raise_max(largest);
    const S factor = exp(before - softmax.shift());
    softmax.sum *= factor;
    out.scale(factor);
  }

  FASTGAT_DEVICE void merge(const ForwardState& other) {
    raise_max(other.softmax.max);
    const S factor = exp(other.softmax.max - softmax.shift());
    softmax.sum = fma(factor, other.softmax.sum, softmax.sum);
    out.add(other.out, factor);
  }

  FASTGAT_DEVICE void finish(const Job& job, const Lane<T>& lane, int row) {
    const Problem& p = job.problem;
    const S inverse_sum = softmax.inverse_sum();
    out.scale(inverse_sum);
    lane.store(job.result, p.width, row, out);
    if (p.stats && lane.is_leader()) {
      *lane.stat(p.stats, row, 0) = softmax.shift();
      *lane.stat(p.stats, row, 1) = inverse_sum;
    }
  }
};

template <class V>
struct Forward : PassBase<typename V::T, Walk::kForward> {
  using S = Sum<typename V::T>;
  using Walker = Edges<V, Walk::kForward>;
  using State = ForwardState<typename V::T>;
  State state;

  FASTGAT_DEVICE void visit(const Walker& edges, const typename Walker::Batch& batch) {
    auto largest = Softmax<S>::empty();
    FASTGAT_UNROLL
    for (const auto& edge : batch) {
      if (edge.is_real) largest.raise_max(edge.score);
    }
    state.raise_max(largest.max);
    FASTGAT_UNROLL
    for (const auto& edge : batch) {
      if (!edge.is_real) continue;
      const S weight = exp(edge.score - state.softmax.shift());
      state.softmax.sum += weight;
      state.out.add(edge.message, edges.weighted(edge, weight * edge.keep));
    }
  }
};

void forward(const Context& context, const Problem& p, const View& out) {
  Job job = make_job(p, p.width);
  job.result = out;
  const dim3 grid = share_out(context, job.layout, job.probes + p.by_dst.count, p.batch);
  with_variant<Walk::kForward>(job, [&](auto v) { run_pass<Forward<decltype(v)>>(context, job, grid); });
}

}  // namespace fastgat::cuda
