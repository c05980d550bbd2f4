// The second pass of backward, over sources. With the notation of targets.cu, whose pass found each delta:
//
//   d_value_j = sum_i P_ij k_ij d_out_i        d_src_j = factor sum_i d_e_ij by_src_ij
//
// It is the one pass that has each d_e_ij, so it also writes the gradients of the edge terms and of att.
#include "cuda/traverse.cuh"

namespace fastgat::cuda {

// For a score with att, each thread leaves a partial sum of d_att in scratch, so their number is limited.
// Fewer threads need less scratch, but share the rows out less evenly.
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

  FASTGAT_DEVICE void finish(const Job& job, const Place<T>& place, int row) {
    place.store(job.grads.in.value, job.problem.width, row, d_value);
    d_src.store_gradient(job, place, job.grads.in.src, row);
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
    const S d_score =
        weight * (edges.weighted(edge, dot) - edge.target[kDelta]) * S(weight != 1 && !edge.is_level);
    const S final_weight = edges.weighted(edge, weight * edge.keep);
    state.d_value.add(edge.message, final_weight);
    PerChannel<T, Score> d_src;
    FASTGAT_UNROLL
    for (int i = 0; i < PerChannel<T, Score>::kSize; ++i) {
      const Channel<S> channel = edges.channel(edge, i);
      d_src[i] = d_score * Score::by_src(edges.constants, channel);
      state.d_src[i] += d_src[i];
      if constexpr (Score::kHasAtt) d_att[i] = fma(d_src[i], channel.z, d_att[i]);
    }
    if constexpr (!V::kLean) {
      const Place<T>& place = edges.place;
      const Inputs& d = edges.job.grads.in;
      if (Score::kIsActivated && d.edge_term) d_src.store_gradient(edges.job, place, d.edge_term, edge.id);
      if constexpr (V::kTakesKey || V::kTakesProjected) {
        if (edges.job.notes.d_scores) note(edges, edge, d_score, final_weight);
      }
      if (!place.is_leader()) return;
      if (d.edge_bias) *place.scalar(d.edge_bias, edge.id) = d_score;
      if (d.edge_weight) *place.scalar(d.edge_weight, edge.id) = weight * dot;
    }
  }

  FASTGAT_DEVICE static void note(const Walker& edges, const Edge<T>& edge, S d_score, S final_weight) {
    const Place<T>& place = edges.place;
    const Problem& p = edges.p;
    const EdgeNotes& notes = edges.job.notes;
    const int64_t index = place.sample * edges.job.edge_ids() + edge.id, at = index * p.heads + place.head;
    if (V::kTakesKey && place.column < int(p.channels)) {
      int signs = 0;
      FASTGAT_UNROLL
      for (int i = 0; i < kPackSize<T>; ++i) signs |= int(edges.channel(edge, i).z > 0) << i;
      notes.signs[uint64_t(at * p.channels + place.column) / kPackSize<T>] = signs;
    }
    if (!place.is_leader()) return;
    static_cast<S*>(notes.d_scores)[at] = d_score;
    if constexpr (V::kTakesProjected) {
      static_cast<S*>(notes.weights)[at] = final_weight;
      if (place.head == 0) notes.targets[index] = edge.neighbor;
    }
  }

  FASTGAT_DEVICE void end_thread(const Job& job, const Place<T>& place) const {
    const Problem& p = job.problem;
    if (!Score::kHasAtt || place.column >= p.channels) return;
    const int64_t share = int64_t(blockIdx.y) * job.layout.workers + place.worker;
    d_att.store(static_cast<S*>(job.att_shares) + (share * p.heads + place.head) * p.channels + place.column);
  }
};

// sums[i] = shares[i] + shares[i + kept] + ..., below `count`. The two may be one array.
template <class S>
__global__ void __launch_bounds__(kBlock) fold_shares(S* shares, int64_t count, S* sums, int64_t kept) {
  for (int64_t i = first_index(); i < kept; i += index_step()) {
    double sum = 0;
#pragma unroll 16
    for (int64_t from = i; from < count; from += kept) sum += shares[from];
    sums[i] = S(sum);
  }
}

template <class S>
void add_shares(const Context& context, S* shares, int64_t count, int64_t size, S* total) {
  do {
    const int64_t kept = divide_up(count, kFanIn);
    launch(context, flat_grid(context, kept * size), fold_shares<S>, shares, count * size,
           kept == 1 ? total : shares, kept * size);
    count = kept;
  } while (count > 1);
}
template void add_shares(const Context&, float*, int64_t, int64_t, float*);
template void add_shares(const Context&, double*, int64_t, int64_t, double*);

void backward_sources(Context& context, const Attention& call, const Gradients& grads,
                      const Handover& given) {
  const Problem& p = call.problem;
  Job job = make_job(call, std::max(p.width, p.channels));
  job.grads = grads;
  job.targets = given.targets, job.mask = given.by_source;
  job.notes = take_notes(context, job);
  with_variant<Walk::kSources>(job, [&](auto v) {
    using Pass = Sources<decltype(v)>;
    using S = typename Pass::S;
    constexpr bool kHasAtt = Pass::Score::kHasAtt;
    const int64_t max_threads = kHasAtt ? kMaxAttThreads : kMaxThreads;
    const dim3 grid = share_out_rows(context, job, job.problem.by_src, max_threads);
    const int64_t shares = int64_t(grid.y) * job.layout.workers, size = p.heads * p.channels;
    if (kHasAtt) job.att_shares = context.take(shares * size * sizeof(S));
    run_pass<Pass>(context, job, grid);
    if (kHasAtt)
      add_shares(context, static_cast<S*>(job.att_shares), shares, size, grads.in.att.row<S>(0, 0));
  });
  job.mask = call.mask;
  feature_gradients(context, job);
}

}  // namespace fastgat::cuda
