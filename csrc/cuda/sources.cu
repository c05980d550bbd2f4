// The second pass of backward, over sources. Every delta is known by now (see targets.cu), so this pass has
// d_e_ij, and writes the gradients of the edge terms and of att too. d_value_j = sum_i P_ij k_ij d_out_i.
#include "cuda/traverse.cuh"

namespace fastgat::cuda {

// With att, each thread leaves a share of d_att. Fewer threads need less scratch, but balance worse.
constexpr int64_t kMaxAttThreads = 1 << 19;
// How many shares one thread adds in turn. More than that take a further launch.
constexpr int kFanIn = 256;

template <class T, class Score>
struct SourceState {
  Wide<T> d_value;
  PerChannel<T, Score> d_src;  // not yet times the score's `factor`

  FASTGAT_DEVICE static SourceState empty() { return {}; }

  FASTGAT_DEVICE void merge(const SourceState& other) {
    d_value.add(other.d_value);
    d_src.add(other.d_src);
  }

  FASTGAT_DEVICE void finish(const Job& job, const Lane<T>& lane, int row) {
    lane.store(job.grads.in.value, job.problem.width, row, d_value);
    d_src.store_gradient(job, lane, job.grads.in.src, row);
  }
};

template <class V>
struct Sources : PassBase<typename V::T, Walk::kSources> {
  using T = typename V::T;
  using S = Sum<T>;
  using Walker = Edges<V, Walk::kSources>;
  using Score = typename V::Score;
  using State = SourceState<T, Score>;
  static constexpr int kMaxRegisters = registers_or(V::kLean && Score::kIsActivated && sizeof(T) == 2, 128);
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
    // If an edge has all of its row's weight, g and delta differ only by rounding, so d_e is set to 0.
    const S d_score = weight * (edges.weighted(edge, dot) - edge.target[kDelta]) * S(weight != 1);
    state.d_value.add(edge.message, edges.weighted(edge, weight * edge.keep));
    PerChannel<T, Score> d_src;
    FASTGAT_UNROLL
    for (int i = 0; i < PerChannel<T, Score>::kSize; ++i) {
      const Channel<S> channel = edges.channel(edge, i);
      d_src[i] = d_score * Score::by_src(edges.constants, channel);
      state.d_src[i] += d_src[i];
      if constexpr (Score::kHasAtt) d_att[i] = fma(d_src[i], channel.z, d_att[i]);
    }
    if constexpr (!V::kLean) {
      const Lane<T>& lane = edges.lane;
      const Inputs& d = edges.job.grads.in;
      if (Score::kIsActivated && d.edge_term) d_src.store_gradient(edges.job, lane, d.edge_term, edge.id);
      if (!lane.is_leader()) return;
      if (d.edge_bias) *lane.scalar(d.edge_bias, edge.id) = d_score;
      if (d.edge_weight) *lane.scalar(d.edge_weight, edge.id) = weight * dot;
    }
  }

  FASTGAT_DEVICE void end_thread(const Job& job, const Lane<T>& lane) const {
    const Problem& p = job.problem;
    if (!Score::kHasAtt || lane.column >= p.channels) return;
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
  with_variant<Walk::kSources>(job, [&](auto v) {
    using Pass = Sources<decltype(v)>;
    using S = typename Pass::S;
    constexpr bool kHasAtt = Pass::Score::kHasAtt;
    const int64_t max_threads = kHasAtt ? kMaxAttThreads : kMaxThreads;
    const dim3 grid = share_out(context, job.layout, items_of(p.by_src), p.batch, max_threads);
    const int64_t shares = int64_t(grid.y) * job.layout.workers, size = p.heads * p.channels;
    if (kHasAtt) job.att_shares = context.take(shares * size * sizeof(S));
    run_pass<Pass>(context, job, grid);
    if (kHasAtt)
      add_all_shares(context, static_cast<S*>(job.att_shares), shares, size, grads.in.att.row<S>(0, 0));
  });
}

}  // namespace fastgat::cuda
