// The two kernels behind every pass, and their launch.
//
// A pass has a `Walker`, which loads a batch of edges, and `visit`, which adds it to the pass's `state`. A
// state fills whole words of Sum<T>, and has `empty`, `merge` and `finish`, which writes a row's results. A
// chunk of a hub leaves its state in scratch, and the states of a hub are merged in the order of its edges.
// So every result has one writer and one order.
#pragma once

#include <algorithm>
#include <cstring>

#include "cuda/check.h"
#include "cuda/edges.cuh"
#include "cuda/kernels.h"

namespace fastgat::cuda {

// A pass's register limit. Without one, ptxas spills a few bytes of some variants to reach a round number of
// registers. Such a variant names a limit that is `enough` for it with up to four edges in flight.
constexpr int registers_or(bool would_spill, int enough) {
  return kRegisters == 0 && kInFlight <= 4 && would_spill ? enough : kRegisters;
}

// What a pass does unless it says otherwise.
template <class Stored, Walk kWhich>
struct PassBase {
  using T = Stored;
  static constexpr Walk kWalk = kWhich;
  static constexpr int kMaxRegisters = kRegisters;

  FASTGAT_DEVICE void begin_item(const Slots&) {}
  FASTGAT_DEVICE void end_thread(const Job&, const Lane<T>&) {}
};

// One thread's states in scratch. The same word of neighbouring threads is adjacent, so accesses coalesce.
template <class T, class State>
struct Partials {
  using S = Sum<T>;
  static constexpr int kWords = sizeof(State) / sizeof(S);
  static_assert(sizeof(State) % sizeof(S) == 0);
  const int64_t pitch;
  S* const first;

  FASTGAT_DEVICE Partials(const Job& job, const Lane<T>& lane, const Rows& rows)
      : pitch(job.layout.threads_per_item()),
        first(static_cast<S*>(job.partials) + lane.sample * rows.chunks * kWords * pitch + lane.index) {}

  FASTGAT_DEVICE void store(int64_t chunk, const State& state) const {
    S words[kWords];
    memcpy(words, &state, sizeof(State));
    FASTGAT_UNROLL
    for (int i = 0; i < kWords; ++i) first[(chunk * kWords + i) * pitch] = words[i];
  }
  FASTGAT_DEVICE State load(int64_t chunk) const {
    S words[kWords];
    FASTGAT_UNROLL
    for (int i = 0; i < kWords; ++i) words[i] = first[(chunk * kWords + i) * pitch];
    State state;
    memcpy(&state, words, sizeof(State));
    return state;
  }
};

// Visits batches until the warp's longest item is done. Threads with fewer edges idle along, which lets every
// shuffle name the whole warp.
template <class Walker, class Pass>
FASTGAT_DEVICE void walk(const Walker& edges, Pass& pass) {
  constexpr int kCount = Walker::kCount;
  int next[kCount];
  edges.read(edges.neighbors, 0, next);
  for (int first = 0; __any_sync(kWholeWarp, first < edges.span.count); first += kCount) {
    typename Walker::Batch batch;
    FASTGAT_UNROLL
    for (int k = 0; k < kCount; ++k) batch[k] = edges.gather(first + k, next[k]);
    // One step ahead, so that a gather never waits for its address.
    edges.read(edges.neighbors, first + kCount, next);
    edges.complete(first, batch);
    pass.visit(edges, batch);
  }
}

// How many blocks of threads with that many registers fit on a multiprocessor. 0 leaves the choice to ptxas.
template <int kEach>
constexpr int kMinBlocks = kEach ? 65536 / (kBlock * kEach) : 0;

template <class Pass>
FASTGAT_INLINE const Rows& rows_of(const Problem& p) {
  return Pass::kWalk == Walk::kSources ? p.by_src : p.by_dst;
}

template <class Pass>
__global__ void __launch_bounds__(kBlock, kMinBlocks<Pass::kMaxRegisters>) traverse(const Job job) {
  using T = typename Pass::T;
  const Layout& layout = job.layout;
  const Rows& rows = rows_of<Pass>(job.problem);
  Lane<T> lane(layout);
  Pass pass{};
  // These bounds are the same in all threads: one without an item still takes part in the shuffles.
  for (lane.sample = blockIdx.y; lane.sample < job.problem.batch; lane.sample += gridDim.y) {
    for (int64_t first = 0; first < layout.items; first += layout.workers) {
      const int64_t item = first + lane.worker;
      const bool has_item = lane.worker < layout.workers && item < layout.items;
      const Span span = has_item ? span_of(rows, item) : Span{};
      const typename Pass::Walker edges(job, lane, span);
      pass.begin_item(edges);
      if constexpr (Pass::kWalk == Walk::kWeights) {
        walk(edges, pass);
      } else {
        using State = typename Pass::State;
        pass.state = State::empty();
        walk(edges, pass);
        if (has_item && item < rows.chunks) {
          Partials<T, State>(job, lane, rows).store(item, pass.state);
        } else if (span.is_real()) {
          pass.state.finish(job, lane, span.row);
        }
      }
    }
  }
  if (lane.worker < layout.workers) pass.end_thread(job, lane);
}

// Item i is the row of the i-th largest degree, so the hubs come first. Few threads run here, so they may
// take all the registers that they want: left to choose, ptxas would spill some.
template <class T, class State>
__global__ void __launch_bounds__(kBlock, 1) merge_hubs(const Job job, const Rows rows) {
  const Layout& layout = job.layout;
  Lane<T> lane(layout);
  if (lane.worker >= layout.workers) return;
  for (int64_t item = lane.worker; item < layout.items; item += layout.workers) {
    const Span hub = planned(rows, rows.chunks + item);
    if (!hub.parts) return;
    for (lane.sample = blockIdx.y; lane.sample < job.problem.batch; lane.sample += gridDim.y) {
      const Partials<T, State> partials(job, lane, rows);
      State state = State::empty();
#pragma unroll 4
      for (int part = 0; part < hub.parts; ++part) state.merge(partials.load(hub.begin + part));
      state.finish(job, lane, hub.row);
    }
  }
}

inline int64_t divide_up(int64_t n, int64_t divisor) { return (n + divisor - 1) / divisor; }

template <class... Arguments>
void launch(const Context& context, dim3 grid, void (*kernel)(Arguments...), Arguments... arguments) {
  if (context.is_measuring) return;
  void* addresses[] = {&arguments...};
  const auto stream = static_cast<cudaStream_t>(context.stream);
  check(cudaLaunchKernel(kernel, grid, dim3(kBlock), addresses, 0, stream), "launch a CUDA kernel");
}

// Threads are numbered in 32 bits, whose division is cheap. Offsets into tensors have 64.
constexpr int64_t kMaxThreads = int64_t(1) << 30;

// Sets the items of `layout`, and returns a grid for them of about `max_threads` at most.
inline dim3 share_out(const Context& context, Layout& layout, int64_t items, int64_t batch,
                      int64_t max_threads = kMaxThreads) {
  const int64_t per_item = layout.threads_per_item();
  const int64_t max_in_x = std::min(max_threads, context.max_blocks_x * kBlock);
  layout.items = items;
  layout.workers = std::max<int64_t>(1, std::min(items, max_in_x / per_item));
  const int64_t threads = layout.workers * per_item;
  const int64_t samples =
      std::min({batch, context.max_blocks_y, std::max<int64_t>(1, max_threads / threads)});
  return dim3(divide_up(threads, kBlock), samples);
}

inline int64_t pack_size(DType dtype) {
  return with_dtype(dtype, [](auto stored) { return kPackSize<decltype(stored)>; });
}

// A job whose pass writes `columns` of each head. A group has the same size in every pass, so that all passes
// add up a score in the same order.
inline Job make_job(const Problem& p, int64_t columns) {
  const int64_t pack = pack_size(p.dtype), widest = std::max(p.width, p.channels);
  Job job{};
  job.problem = p;
  job.doubles = {ScoreConstants<double>::of<double>(p), p.dropout.scale};
  job.floats = {ScoreConstants<float>::of<float>(p), float(p.dropout.scale)};
  job.is_wide = widest > kWarp * pack;
  Layout& layout = job.layout;
  while ((pack << layout.log_group) < std::min(widest, kWarp * pack)) ++layout.log_group;
  if (p.heads * widest > kMaxThreads / 2) {
    throw std::invalid_argument("the cuda backend takes at most 2^29 features per node (heads × width)");
  }
  layout.tiles = std::max<int64_t>(1, divide_up(columns, kWarp * pack));
  layout.groups = p.heads * layout.tiles;
  return job;
}

// Whether a lean Variant can run this pass of the job.
template <Walk kWalk, class Score>
bool fits_lean(const Job& job) {
  const Problem& p = job.problem;
  const View &value = p.in.value, &src = p.in.src;
  const bool value_is_src = value.data == src.data && value.row_stride == src.row_stride &&
                            value.batch_stride == src.batch_stride && p.width == p.channels;
  const bool has_terms = p.in.edge_term || p.in.edge_bias || p.in.edge_weight || job.grads.attention;
  const bool needs_dense_ids = p.is_dense && p.dropout.seed;
  const bool sums_wide_head = job.is_wide && (Score::kHasChannels || kWalk != Walk::kForward);
  return !has_terms && !needs_dense_ids && !sums_wide_head && (value_is_src || !Score::kSrcIsValue);
}

// To keep the build short, float64 and the pass that returns the weights have no lean Variant.
template <Walk kWalk, class Score, class F>
void with_variant_of(Score, const Job& job, F f) {
  with_dtype(job.problem.dtype, [&](auto stored) {
    using T = decltype(stored);
    if constexpr (!std::is_same_v<T, double> && kWalk != Walk::kWeights) {
      if (fits_lean<kWalk, Score>(job)) return f(Variant<T, Score, true>{});
    }
    return f(Variant<T, Score, false>{});
  });
}

// Calls f with the Variant that the job needs.
template <Walk kWalk, class F>
void with_variant(const Job& job, F f) {
  with_score(job.problem, [&](auto score) { with_variant_of<kWalk>(score, job, f); });
}

inline int64_t items_of(const Rows& rows) { return rows.chunks + rows.count; }

// Queues a pass on a grid from `share_out` and, if the graph has hubs, their merge.
template <class Pass>
void run_pass(Context& context, Job job, dim3 grid) {
  using State = typename Pass::State;
  const Rows rows = rows_of<Pass>(job.problem);
  const int64_t batch = job.problem.batch, taken = context.taken;
  job.partials = context.take(batch * rows.chunks * job.layout.threads_per_item() * sizeof(State));
  launch(context, grid, traverse<Pass>, job);
  if (rows.chunks) {
    grid = share_out(context, job.layout, std::min(rows.chunks / 2, rows.count), batch);
    launch(context, grid, merge_hubs<typename Pass::T, State>, job, rows);
  }
  context.taken = taken;  // the next pass starts after this one, and may use the same bytes
}

}  // namespace fastgat::cuda
