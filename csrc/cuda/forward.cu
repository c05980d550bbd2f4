// The output, by an online softmax: each neighbour is read once.
#include "common/softmax.h"
#include "cuda/traverse.cuh"

namespace fastgat::cuda {

template <class T>
struct ForwardState {
  using S = Sum<T>;
  Softmax<S> softmax;
  Wide<T> out;  // not yet divided by softmax.sum

  FASTGAT_DEVICE static ForwardState empty() { return {Softmax<S>::empty(), {}}; }
  FASTGAT_DEVICE S shift() const { return softmax.shift(); }

  // The sums hold exp(score - shift). This raises the shift to `largest` if that is higher, rescales them,
  // and returns the factor that it used.
  FASTGAT_DEVICE S raise_max(S largest) {
    const S before = softmax.max;
    softmax.raise_max(largest);
    const S factor = exp(before - softmax.shift());
    softmax.sum *= factor;
    out.scale(factor);
    return factor;
  }

  // `weight` is exp(score - shift), and `factor` is that times dropout's factor and edge_weight.
  FASTGAT_DEVICE void add(S weight, S factor, const Edge<T>& edge, S) {
    softmax.sum += weight;
    out.add(edge.message, factor);
  }

  FASTGAT_DEVICE void merge(const ForwardState& other) {
    raise_max(other.softmax.max);
    const S factor = exp(other.softmax.max - softmax.shift());
    softmax.sum = fma(factor, other.softmax.sum, softmax.sum);
    out.add(other.out, factor);
  }

  FASTGAT_DEVICE void finish(const Job& job, const Place<T>& place, int row) {
    const Problem& p = job.problem;
    const S inverse_sum = softmax.inverse_sum();
    out.scale(inverse_sum);
    place.store(job.result, p.width, row, out);
    if (p.stats && place.is_leader()) {
      *place.stat(p.stats, row, 0) = softmax.shift();
      *place.stat(p.stats, row, 1) = inverse_sum;
    }
  }
};

// Also sums on their own the edges whose z = dst + src is above 0, and saves the two rows that spare backward
// a walk: see targets.cu.
template <class T>
struct SavingState {
  using S = Sum<T>;
  ForwardState<T> all;
  S mass_above;
  Wide<T> out_above;

  FASTGAT_DEVICE static SavingState empty() { return {ForwardState<T>::empty(), 0, {}}; }
  FASTGAT_DEVICE S shift() const { return all.shift(); }

  FASTGAT_DEVICE void raise_max(S largest) {
    const S factor = all.raise_max(largest);
    mass_above *= factor;
    out_above.scale(factor);
  }

  FASTGAT_DEVICE void add(S weight, S factor, const Edge<T>& edge, S z) {
    all.add(weight, factor, edge, z);
    if (z > 0) mass_above += weight, out_above.add(edge.message, factor);
  }

  FASTGAT_DEVICE void merge(const SavingState& other) {
    raise_max(other.all.softmax.max);
    all.merge(other.all);
    const S factor = exp(other.all.softmax.max - shift());
    mass_above = fma(factor, other.mass_above, mass_above);
    out_above.add(other.out_above, factor);
  }

  FASTGAT_DEVICE void finish(const Job& job, const Place<T>& place, int row) {
    // centred = out_above - out * mass_above / sum. Where all z have one sign the gradient of dst is exactly
    // 0, and so must this be: hence the factor -1 where the two masses are equal.
    const S inverse_sum = all.softmax.inverse_sum(), sum = all.softmax.sum;
    Wide<T> centred = out_above;
    centred.add(all.out, mass_above == sum ? -1 : -mass_above * inverse_sum);
    centred.scale(inverse_sum);
    all.finish(job, place, row);
    if (place.column >= int(job.problem.width)) return;
    all.out.store(place.sums(job.problem, row, 0));
    centred.store(place.sums(job.problem, row, 1));
  }
};

// Also sums the dot product's edge_attr under the same weights, into `Projected::sums`.
template <class T>
struct ProjectedState {
  using S = Sum<T>;
  ForwardState<T> all;
  Wide<T> attr_sums;

  FASTGAT_DEVICE static ProjectedState empty() { return {ForwardState<T>::empty(), {}}; }
  FASTGAT_DEVICE S shift() const { return all.shift(); }
  FASTGAT_DEVICE void raise_max(S largest) { attr_sums.scale(all.raise_max(largest)); }

  FASTGAT_DEVICE void add(S weight, S factor, const Edge<T>& edge, S z) {
    all.add(weight, factor, edge, z);
    attr_sums.add(edge.feat, factor);
  }

  FASTGAT_DEVICE void merge(const ProjectedState& other) {
    raise_max(other.all.softmax.max);
    all.merge(other.all);
    attr_sums.add(other.attr_sums, exp(other.all.softmax.max - shift()));
  }

  FASTGAT_DEVICE void finish(const Job& job, const Place<T>& place, int row) {
    attr_sums.scale(all.softmax.inverse_sum());
    place.store_projected(job.problem, job.problem.projected.sums, row, attr_sums);
    all.finish(job, place, row);
  }
};

template <class V, template <class> class StateOf>
struct Forward : PassBase<typename V::T, Walk::kForward> {
  using S = Sum<typename V::T>;
  using Walker = Edges<V, Walk::kForward>;
  using State = StateOf<typename V::T>;
  static constexpr int kMaxRegisters = registers_or(V::kSrcIsValue && sizeof(typename V::T) == 4, 96);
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
      const S weight = exp(edge.score - state.shift());
      state.add(weight, edges.weighted(edge, weight * edge.keep), edge, edges.channel(edge, 0).z);
    }
  }
};

void forward(Context& context, const Attention& call, const View& out) {
  const Problem& p = call.problem;
  Job job = make_job(call, std::max(p.width, p.projected.features));
  job.result = out;
  const dim3 grid = share_out_rows(context, job, job.problem.by_dst);
  with_variant<Walk::kForward>(job, [&](auto v) {
    using V = decltype(v);
    if constexpr (V::kCanSaveSums) {
      if (p.sums) return run_pass<Forward<V, SavingState>>(context, job, grid);
    }
    if (p.sums) throw std::invalid_argument("this variant of the CUDA kernels saves no sums");
    if constexpr (V::kTakesProjected) {
      run_pass<Forward<V, ProjectedState>>(context, job, grid);
    } else {
      run_pass<Forward<V, ForwardState>>(context, job, grid);
    }
  });
}

}  // namespace fastgat::cuda
