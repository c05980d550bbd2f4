// The sum, mean and maximum of messages, and the gradient of their weights.
#include "cuda/traverse.cuh"

namespace fastgat::cuda {

// An edge id for each column of a pack.
template <class T>
struct EdgeIds {
  static constexpr int kSize = kPackSize<T>;
  int32_t items[kSize];

  FASTGAT_DEVICE static EdgeIds load(const int32_t* address) {
    if constexpr (kSize == 2) {
      return {{__ldg(address), __ldg(address + 1)}};
    } else {
      EdgeIds ids;
      FASTGAT_UNROLL
      for (int first = 0; first < kSize; first += 4) {
        const auto pack = Pack<int32_t>::load(address + first);
        FASTGAT_UNROLL
        for (int i = 0; i < 4; ++i) ids.items[first + i] = pack.words[i];
      }
      return ids;
    }
  }

  FASTGAT_DEVICE void store(int32_t* address) const {
    if constexpr (kSize == 2) {
      address[0] = items[0], address[1] = items[1];
    } else {
      FASTGAT_UNROLL
      for (int i = 0; i < kSize; i += 4) {
        __stwb(reinterpret_cast<uint4*>(address + i),
               make_uint4(items[i], items[i + 1], items[i + 2], items[i + 3]));
      }
    }
  }
};

template <class T>
struct Message {
  bool is_real;
  int neighbor;
  int id;  // what names the edge as a winner: its position in the list or, on a mask, its source
  Pack<T> features;
  EdgeIds<T> chosen;
  Sum<T> weight, scale;
};

// The walker of the passes below. Only a sum has `scale` and `chosen`. Without kLoads, the pass itself reads
// the features.
template <class T, Form kForm, bool kSums, bool kLoads = true>
struct Messages : Slots<kForm> {
  using Slots<kForm>::span;
  static constexpr int kCount = kLoads ? kInFlight : kInFlight / 2;
  using Batch = Message<T>[kCount];

  const Job& job;
  const Gather& g;
  const Place<T>& place;
  const Column<T> features;

  FASTGAT_DEVICE Messages(const Job& job, const Place<T>& place, const Span& span)
      : Slots<kForm>(job, job.problem.by_dst, place.sample, span),
        job(job),
        g(job.gather),
        place(place),
        features(place.packs(g.features, job.problem.width)) {}

  FASTGAT_DEVICE EdgeIds<T> chosen(int neighbor, int at) const {
    const int32_t* row = g.chosen.row<int32_t>(place.sample, neighbor);
    return EdgeIds<T>::load(row + (place.head * job.problem.width + at));
  }

  FASTGAT_DEVICE Message<T> gather(int position, int neighbor) const {
    Message<T> message{position < span.count, neighbor, 0, {}, {}, 1, 1};
    if constexpr (kLoads) message.features = Pack<T>::load(features[neighbor]);
    if (kSums && kLoads && g.chosen) message.chosen = chosen(neighbor, 0);
    if (kSums && g.scale) message.scale = __ldg(place.scalar(g.scale, neighbor));
    return message;
  }

  // The edge's place among the weights. A mask has one for each pair.
  FASTGAT_DEVICE int64_t edge_id(const Message<T>& message) const {
    if constexpr (kForm == Form::kLists) return message.id;
    const Mask& mask = job.mask;
    if (!message.is_real) return 0;
    return mask.is_transposed ? message.neighbor * mask.rows + span.row
                              : span.row * mask.columns + message.neighbor;
  }

  FASTGAT_DEVICE void complete(int first, Batch& batch) const {
    if (!g.weight && !g.chosen && !job.winner && kLoads) return;
    int listed[kCount] = {};
    this->listed_ids(first, listed);
    FASTGAT_UNROLL
    for (int k = 0; k < kCount; ++k) {
      Message<T>& message = batch[k];
      message.id = kForm == Form::kLists ? listed[k] : job.mask.is_transposed ? span.row : message.neighbor;
      if (g.weight) message.weight = __ldg(place.scalar(g.weight, edge_id(message)));
    }
  }
};

template <class T>
struct SumState {
  static constexpr bool kSums = true;
  Wide<T> sum;

  FASTGAT_DEVICE static SumState empty() { return {}; }

  FASTGAT_DEVICE void add(const Gather& g, const Message<T>& message) {
    const Sum<T> factor = message.weight * message.scale;
    FASTGAT_UNROLL
    for (int i = 0; i < kPackSize<T>; ++i) {
      if (!g.chosen || message.chosen.items[i] == message.id)
        sum[i] = fma(factor, message.features[i], sum[i]);
    }
  }

  FASTGAT_DEVICE void merge(const SumState& other) { sum.add(other.sum); }

  FASTGAT_DEVICE void finish(const Job& job, const Place<T>& place, int row) {
    if (job.gather.reduce == Reduce::kMean) {
      const Span all = job.problem.is_dense ? stretch_of(job.mask, place.sample, row, 0, 1)
                                            : whole_row(job.gather.rows, row);
      const int count = all.count ? all.count : 1;
      FASTGAT_UNROLL
      for (int i = 0; i < kPackSize<T>; ++i) sum[i] /= Sum<T>(count);
    }
    place.store(job.result, job.problem.width, row, sum);
  }
};

template <class T>
struct MaxState {
  static constexpr bool kSums = false;
  Wide<T> largest;
  EdgeIds<T> winner;  // -1 until there is one

  FASTGAT_DEVICE static MaxState empty() {
    MaxState state{};
    FASTGAT_UNROLL
    for (int32_t& id : state.winner.items) id = -1;
    return state;
  }

  // Edges come in order, so a tie stays with the first. NaN is larger than all else.
  FASTGAT_DEVICE void offer(int i, Sum<T> x, int32_t id) {
    if (winner.items[i] < 0 || (largest[i] == largest[i] && !(x <= largest[i]))) {
      largest[i] = x, winner.items[i] = id;
    }
  }

  FASTGAT_DEVICE void add(const Gather&, const Message<T>& message) {
    FASTGAT_UNROLL
    for (int i = 0; i < kPackSize<T>; ++i) offer(i, message.weight * message.features[i], message.id);
  }

  FASTGAT_DEVICE void merge(const MaxState& other) {
    if (other.winner.items[0] < 0) return;  // a chunk of a mask may have no edge
    FASTGAT_UNROLL
    for (int i = 0; i < kPackSize<T>; ++i) offer(i, other.largest[i], other.winner.items[i]);
  }

  FASTGAT_DEVICE void finish(const Job& job, const Place<T>& place, int row) const {
    place.store(job.result, job.problem.width, row, largest);
    if (job.winner) winner.store(job.winner.row<int32_t>(place.sample, row) + place.head * kPackSize<T>);
  }
};

template <class Stored, template <class> class StateOf, Form kForm>
struct Reduction : PassBase<Stored, Walk::kForward> {
  using State = StateOf<Stored>;
  using Walker = Messages<Stored, kForm, State::kSums>;
  static constexpr int kMaxRegisters = State::kSums ? 0 : 96;  // ptxas would spill a maximum to fit 72
  State state;

  FASTGAT_DEVICE void visit(const Walker& messages, const typename Walker::Batch& batch) {
    FASTGAT_UNROLL
    for (const auto& message : batch) {
      if (message.is_real) state.add(messages.g, message);
    }
  }
};

// Each edge's dot product of its message with its own row. One group of threads covers the whole width.
template <class T, Form kForm>
struct EdgeDots : PassBase<T, Walk::kWeights> {
  using Walker = Messages<T, kForm, true, false>;
  static constexpr int kMaxRegisters = 80;  // ptxas would spill to fit 56

  FASTGAT_DEVICE void visit(const Walker& messages, const typename Walker::Batch& batch) {
    const Job& job = messages.job;
    const Place<T>& place = messages.place;
    const int width = job.problem.width;
    Sum<T> dots[Walker::kCount] = {};
#pragma unroll 1
    for (int at = place.column; batch[0].is_real && at < width; at += kWarp * kPackSize<T>) {
      const auto own = Pack<T>::load(place.features(job.problem.in.dst, width, messages.span.row, at));
      FASTGAT_UNROLL
      for (int k = 0; k < Walker::kCount; ++k) {
        const auto other = Pack<T>::load(place.features(messages.g.features, width, batch[k].neighbor, at));
        const auto chosen = messages.g.chosen ? messages.chosen(batch[k].neighbor, at) : EdgeIds<T>{};
        FASTGAT_UNROLL
        for (int i = 0; i < kPackSize<T>; ++i) {
          if (!messages.g.chosen || chosen.items[i] == batch[k].id) dots[k] = fma(own[i], other[i], dots[k]);
        }
      }
    }
    sum_over_group(job.layout, [&](auto add_partner) {
      FASTGAT_UNROLL
      for (Sum<T>& dot : dots) add_partner(dot);
    });
    FASTGAT_UNROLL
    for (int k = 0; k < Walker::kCount; ++k) {
      if (batch[k].is_real && place.is_leader())
        *place.scalar(job.result, messages.edge_id(batch[k])) = dots[k] * batch[k].scale;
    }
  }
};

// The traversal sees the features as heads of `head_width`.
static Job make_job(Context& context, const Aggregation& call, int64_t head_width, const View& result) {
  const Gather& g = call.gather;
  Problem p{};
  p.dtype = g.dtype, p.batch = g.batch, p.num_edges = g.num_edges, p.by_dst = g.rows;
  p.heads = g.width / head_width, p.width = head_width, p.is_dense = call.is_dense;
  Job job = make_job({p, call.is_by_source ? transposed(context, call.mask, g.batch) : call.mask}, 0);
  job.gather = g, job.result = result;
  return job;
}

// Calls f with a value of the storage type, and the graph's Form as an integral constant.
template <class F>
static void with_types(const Aggregation& call, F f) {
  with_dtype(call.gather.dtype, [&](auto stored) {
    if (call.is_dense) return f(stored, std::integral_constant<Form, Form::kMask>{});
    f(stored, std::integral_constant<Form, Form::kLists>{});
  });
}

void gather(Context& context, const Aggregation& call, const View& out, const View& winner) {
  // No column depends on another, so each pack is a head of its own, and no thread is idle at any width.
  Job job = make_job(context, call, pack_size(call.gather.dtype), out);
  job.winner = winner;
  const dim3 grid = share_out_rows(context, job, job.problem.by_dst);
  with_types(call, [&](auto stored, auto form) {
    using T = decltype(stored);
    constexpr Form kForm = decltype(form)::value;
    if (call.gather.reduce == Reduce::kMax)
      return run_pass<Reduction<T, MaxState, kForm>>(context, job, grid);
    run_pass<Reduction<T, SumState, kForm>>(context, job, grid);
  });
}

void edge_dots(Context& context, const Aggregation& call, const View& own, const View& dots) {
  Job job = make_job(context, call, call.gather.width, dots);
  job.problem.in.dst = own;
  const dim3 grid = share_out_rows(context, job, job.problem.by_dst);
  with_types(call, [&](auto stored, auto form) {
    launch(context, grid, traverse<EdgeDots<decltype(stored), decltype(form)::value>>, job);
  });
}

}  // namespace fastgat::cuda
