// The second pass of backward, over sources. Every delta is known by now (see targets.cu), so this pass has
// d_e_ij, and writes the gradients of the edge terms and of att too. d_value_j = sum_i P_ij k_ij d_out_i.
#include "cuda/traverse.cuh"

namespace fastgat::cuda {

// Each thread of GATv2's pass leaves a share of d_att. Fewer threads need less scratch, but balance worse.
constexpr int64_t kMaxAttThreads = 1 << 19;
// How many shares one thread adds in turn. More than that take a further launch.
constexpr int kFanIn = 256;

template <class T, bool kV2>
struct SourceState {
  static constexpr int kSize = kV2 ? kPackSize<T> : 1;
  Wide<T> d_value;
  Vector<Sum<T>, kSize> d_src;  // for GATv2, still to be multiplied by att

  FASTGAT_DEVICE static SourceState empty() { return {}; }

  FASTGAT_DEVICE void merge(const SourceState& other) {
    d_value.add(other.d_value);
    d_src.add(other.d_src);
  }

  FASTGAT_DEVICE void finish(const Job& job, const Lane<T>& lane, int row) {
    const Problem& p = job.problem;
    lane.store(job.grads.in.value, p.width, row, d_value);
    if constexpr (kV2) {
      d_src.multiply(lane.att(p, lane.column));
      lane.store(job.grads.in.src, p.channels, row, d_src);
    } else if (lane.is_leader()) {
      *lane.scalar(job.grads.in.src, row) = d_src[0];
    }
  }
};

template <class V>
struct Sources : PassBase<typename V::T, Walk::kSources> {
  using T = typename V::T;
  using S = Sum<T>;
  using Walker = Edges<V, Walk::kSources>;
  using State = SourceState<T, V::kV2>;
  static constexpr int kMaxRegisters = registers_or(V::kPlain && !V::kV2 && sizeof(T) == 2, 128);
  State state;
  Wide<T> d_att;  // over all the items of this thread

  FASTGAT_DEVICE void visit(const Walker& edges, const typename Walker::Batch& batch) {
    FASTGAT_UNROLL
    for (const auto& edge : batch) {
      if (edge.is_real) add(edges, edge);
    }
  }

  FASTGAT_DEVICE void add(const Walker& edges, const Edge<T>& edge) {
    const S weight = SavedSoftmax<T>{edge.target[kShift], edge.target[kInverseSum]}(edge.score);
    const S dot = edge.dot * edge.keep;
    // With all of the weight, g and delta differ only in how they were rounded.
    const S d_score = weight * (edges.weighted(edge, dot) - edge.target[kDelta]) * S(weight != 1);
    state.d_value.add(edge.message, edges.weighted(edge, weight * edge.keep));
    Vector<S, State::kSize> d_z;
    FASTGAT_UNROLL
    for (int i = 0; i < State::kSize; ++i) {
      const S z = edges.z(edge, i);
      d_z[i] = d_score * edges.activation.slope(z);
      state.d_src[i] += d_z[i];
      if constexpr (V::kV2) d_att[i] = fma(d_z[i], z, d_att[i]);
    }
    if constexpr (!V::kPlain) {
      const Lane<T>& lane = edges.lane;
      const Inputs& d = edges.job.grads.in;
      if constexpr (V::kV2) {
        d_z.multiply(edges.att);
        if (d.edge_term) lane.store(d.edge_term, edges.p.channels, edge.id, d_z);
      }
      if (!lane.is_leader()) return;
      if (!V::kV2 && d.edge_term) *lane.scalar(d.edge_term, edge.id) = d_z[0];
      if (d.edge_bias) *lane.scalar(d.edge_bias, edge.id) = d_score;
      if (d.edge_weight) *lane.scalar(d.edge_weight, edge.id) = weight * dot;
    }
  }

  FASTGAT_DEVICE void end_thread(const Job& job, const Lane<T>& lane) const {
    const Problem& p = job.problem;
    if (!V::kV2 || lane.column >= p.channels) return;
    const int64_t share = int64_t(blockIdx.y) * job.layout.workers + lane.worker;
    d_att.store(static_cast<S*>(job.att_shares) + (share * p.heads + lane.head) * p.channels + lane.column);
  }
};

// sums[i] = shares[i] + shares[i + kept] + ..., below `count`. The two may be one array.
template <class S>
__global__ void __launch_bounds__(kBlock) add_shares(S* shares, int64_t count, S* sums, int64_t kept) {
  for (int64_t i = int64_t(blockIdx.x) * kBlock + threadIdx.x; i < kept; i += int64_t(gridDim.x) * kBlock) {
    double sum = 0;
#pragma unroll 16
    for (int64_t from = i; from < count; from += kept) sum += shares[from];
    sums[i] = S(sum);
  }
}

template <class S>
void add_all_shares(const Context& context, S* shares, int64_t rows, int64_t size, S* total) {
  do {
    const int64_t kept = divide_up(rows, kFanIn);
    const dim3 grid(std::min(divide_up(kept * size, kBlock), context.max_blocks_x));
    launch(context, grid, add_shares<S>, shares, rows * size, kept == 1 ? total : shares, kept * size);
    rows = kept;
  } while (rows > 1);
}

void backward_sources(Context& context, const Problem& p, const Gradients& grads, void* targets) {
  Job job = make_job(p, std::max(p.width, p.channels));
  job.grads = grads;
  job.targets = targets;
  const int64_t max_threads = p.is_v2() ? kMaxAttThreads : kMaxThreads;
  const dim3 grid = share_out(context, job.layout, items_of(p.by_src), p.batch, max_threads);
  with_variant<Walk::kSources>(job, [&](auto v) {
    using Pass = Sources<decltype(v)>;
    using S = typename Pass::S;
    const int64_t shares = int64_t(grid.y) * job.layout.workers, size = p.heads * p.channels;
    if (p.is_v2()) job.att_shares = context.take(shares * size * sizeof(S));
    run_pass<Pass>(context, job, grid);
    if (p.is_v2())
      add_all_shares(context, static_cast<S*>(job.att_shares), shares, size, grads.in.att.row<S>(0, 0));
  });
}

}  // namespace fastgat::cuda
