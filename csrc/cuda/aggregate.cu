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
  int neighbor, id;
  Pack<T> features;
  EdgeIds<T> chosen;
  Sum<T> weight, scale;
};

// The walker of the passes below. Only a sum has `scale` and `chosen`. Without kLoads, the pass itself reads
// the features.
template <class T, bool kSums, bool kLoads = true>
struct Messages : Slots {
  static constexpr int kCount = kLoads ? kInFlight : kInFlight / 2;
  using Batch = Message<T>[kCount];

  const Job& job;
  const Gather& g;
  const Lane<T>& lane;
  const Column<T> features;

  FASTGAT_DEVICE Messages(const Job& job, const Lane<T>& lane, const Span& span)
      : Slots(job.gather.rows, span),
        job(job),
        g(job.gather),
        lane(lane),
        features(lane.packs(g.features, job.problem.width)) {}

  FASTGAT_DEVICE EdgeIds<T> chosen(int neighbor, int at) const {
    const int32_t* row = g.chosen.row<int32_t>(lane.sample, neighbor);
    return EdgeIds<T>::load(row + (lane.head * job.problem.width + at));
  }

  FASTGAT_DEVICE Message<T> gather(int position, int neighbor) const {
    Message<T> message{position < span.count, neighbor, 0, {}, {}, 1, 1};
    if constexpr (kLoads) message.features = Pack<T>::load(features[neighbor]);
    if (kSums && kLoads && g.chosen) message.chosen = chosen(neighbor, 0);
    if (kSums && g.scale) message.scale = __ldg(lane.scalar(g.scale, neighbor));
    return message;
  }

  FASTGAT_DEVICE void complete(int first, Batch& batch) const {
    if (!g.weight && !g.chosen && !job.winner && kLoads) return;
    int listed[kCount];
    read(ids, first, listed);
    FASTGAT_UNROLL
    for (int k = 0; k < kCount; ++k) {
      batch[k].id = listed[k];
      if (g.weight) batch[k].weight = __ldg(lane.scalar(g.weight, listed[k]));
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

  FASTGAT_DEVICE void finish(const Job& job, const Lane<T>& lane, int row) {
    if (const int count = job.gather.reduce == Reduce::kMean ? whole_row(job.gather.rows, row).count : 0) {
      FASTGAT_UNROLL
      for (int i = 0; i < kPackSize<T>; ++i) sum[i] /= Sum<T>(count);
    }
    lane.store(job.result, job.problem.width, row, sum);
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

  // A chunk is never empty.
  FASTGAT_DEVICE void merge(const MaxState& other) {
    FASTGAT_UNROLL
    for (int i = 0; i < kPackSize<T>; ++i) offer(i, other.largest[i], other.winner.items[i]);
  }

  FASTGAT_DEVICE void finish(const Job& job, const Lane<T>& lane, int row) const {
    lane.store(job.result, job.problem.width, row, largest);
    if (job.winner) winner.store(job.winner.row<int32_t>(lane.sample, row) + lane.head * kPackSize<T>);
  }
};

template <class Stored, template <class> class StateOf>
struct Reduction : PassBase<Stored, Walk::kForward> {
  using State = StateOf<Stored>;
  using Walker = Messages<Stored, State::kSums>;
  static constexpr int kMaxRegisters = State::kSums ? 0 : 96;  // ptxas would spill a maximum to fit 72
  State state;

  FASTGAT_DEVICE void visit(const Walker& messages, const typename Walker::Batch& batch) {
    FASTGAT_UNROLL
    for (const auto& message : batch) {
      if (message.is_real) state.add(messages.g, message);
    }
  }
};

// A row's group of threads goes over all tiles of the features, and adds up what its threads found.
template <class T>
struct EdgeDots : PassBase<T, Walk::kWeights> {
  using Walker = Messages<T, true, false>;
  static constexpr int kMaxRegisters = 80;  // ptxas would spill to fit 56

  FASTGAT_DEVICE void visit(const Walker& messages, const typename Walker::Batch& batch) {
    const Job& job = messages.job;
    const Lane<T>& lane = messages.lane;
    const int width = job.problem.width;
    Sum<T> dots[Walker::kCount] = {};
#pragma unroll 1
    for (int at = lane.column; batch[0].is_real && at < width; at += kWarp * kPackSize<T>) {
      const auto own = Pack<T>::load(lane.features(job.problem.in.dst, width, messages.span.row, at));
      FASTGAT_UNROLL
      for (int k = 0; k < Walker::kCount; ++k) {
        const auto other = Pack<T>::load(lane.features(messages.g.features, width, batch[k].neighbor, at));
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
      if (batch[k].is_real && lane.is_leader())
        *lane.scalar(job.result, batch[k].id) = dots[k] * batch[k].scale;
    }
  }
};

// The traversal sees the features as heads of `head_width`.
static Job make_job(const Gather& g, int64_t head_width, const View& result) {
  Problem p{};
  p.dtype = g.dtype, p.batch = g.batch, p.num_edges = g.num_edges, p.by_dst = g.rows;
  p.heads = g.width / head_width, p.width = head_width;
  Job job = make_job(p, 0);
  job.gather = g, job.result = result;
  return job;
}

void gather(Context& context, const Gather& g, const View& out, const View& winner) {
  // Columns do not meet, so each pack is a head of its own, and no thread is idle at any width.
  Job job = make_job(g, pack_size(g.dtype), out);
  job.winner = winner;
  const dim3 grid = share_out(context, job.layout, items_of(g.rows), g.batch);
  with_dtype(g.dtype, [&](auto stored) {
    using T = decltype(stored);
    const auto run =
        g.reduce == Reduce::kMax ? run_pass<Reduction<T, MaxState>> : run_pass<Reduction<T, SumState>>;
    run(context, job, grid);
  });
}

void edge_dots(Context& context, const Gather& g, const View& own, const View& dots) {
  Job job = make_job(g, g.width, dots);
  job.problem.in.dst = own;
  const dim3 grid = share_out(context, job.layout, items_of(g.rows), g.batch);
  with_dtype(g.dtype, [&](auto stored) { launch(context, grid, traverse<EdgeDots<decltype(stored)>>, job); });
}

}  // namespace fastgat::cuda
