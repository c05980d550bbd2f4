// The two kernels behind every pass, and their launch.
//
// A pass has a `Walker`, which loads a batch of edges, and `visit`, which adds that batch to the pass's
// `state`. A state has `empty`, `merge`, and `finish`, which writes a row's results. A chunk of a hub (see
// layout.cuh) leaves its state in scratch, as words of Sum<T>, and the states of a hub are then merged in the
// order of its edges. So every result has one writer and one order.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cuda/edges.cuh"
#include "cuda/launch.cuh"

namespace fastgat::cuda {

// A pass's register limit, or 0 for none. Without a limit, ptxas spills a few bytes of some variants to reach
// a round number of registers. Those get the limit `enough`, which holds up to four edges in flight.
constexpr int registers_or(bool would_spill, int enough) {
  return kRegisters == 0 && kInFlight <= 4 && would_spill ? enough : kRegisters;
}

// What a pass does unless it says otherwise.
template <class Stored, Walk kWhich>
struct PassBase {
  using T = Stored;
  static constexpr Walk kWalk = kWhich;
  static constexpr int kMaxRegisters = kRegisters;

  FASTGAT_DEVICE void begin_thread(const Job&) {}
  template <class Walker>
  FASTGAT_DEVICE void begin_item(const Walker&) {}
  FASTGAT_DEVICE void end_thread(const Job&, const Place<T>&) {}
};

// One thread's states in scratch. The same word of neighbouring threads is adjacent, so accesses coalesce.
template <class T, class State>
struct Partials {
  using S = Sum<T>;
  static constexpr int kWords = sizeof(State) / sizeof(S);
  static_assert(sizeof(State) % sizeof(S) == 0);
  const int64_t pitch;
  S* const first;

  FASTGAT_DEVICE Partials(const Job& job, const Place<T>& place, const Rows& rows)
      : pitch(job.layout.threads_per_item()),
        first(static_cast<S*>(job.partials) + place.sample * rows.chunks * kWords * pitch + place.index) {}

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
FASTGAT_DEVICE void walk(Walker& edges, Pass& pass) {
  constexpr int kCount = Walker::kCount;
  int next[kCount];
  edges.next_neighbors(0, next);
  for (int first = 0; __any_sync(kWholeWarp, first < edges.span.count); first += kCount) {
    typename Walker::Batch batch;
    FASTGAT_UNROLL
    for (int k = 0; k < kCount; ++k) batch[k] = edges.gather(first + k, next[k]);
    // The neighbours' ids are read one batch ahead, so that `gather` never waits for its addresses.
    edges.next_neighbors(first + kCount, next);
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
  using Walker = typename Pass::Walker;
  const Layout& layout = job.layout;
  const Rows& rows = rows_of<Pass>(job.problem);
  Place<T> place(layout);
  Pass pass{};
  pass.begin_thread(job);
  // All threads run these loops equally often: one without an item must still take part in the shuffles.
  for (place.sample = blockIdx.y; place.sample < job.problem.batch; place.sample += gridDim.y) {
    for (int64_t first = 0; first < layout.items; first += layout.workers) {
      const int64_t item = first + place.worker;
      const bool has_item = place.worker < layout.workers && item < layout.items;
      const Span span = has_item ? span_of<Walker::kForm>(job, rows, place.sample, item) : Span{};
      Walker edges(job, place, span);
      pass.begin_item(edges);
      if constexpr (Pass::kWalk == Walk::kWeights) {
        walk(edges, pass);
      } else {
        using State = typename Pass::State;
        pass.state = State::empty();
        walk(edges, pass);
        if (has_item && item < rows.chunks) {
          Partials<T, State>(job, place, rows).store(item, pass.state);
        } else if (span.is_real()) {
          pass.state.finish(job, place, span.row);
        }
      }
    }
  }
  if (place.worker < layout.workers) pass.end_thread(job, place);
}

// Merges the partial results of each hub. Few threads run here, so they may take all the registers that they
// want: left to choose, ptxas would spill some.
template <class T, class State>
__global__ void __launch_bounds__(kBlock, 1) merge_hubs(const Job job, const Rows rows) {
  const Layout& layout = job.layout;
  Place<T> place(layout);
  if (place.worker >= layout.workers) return;
  for (int64_t item = place.worker; item < layout.items; item += layout.workers) {
    const Span hub = hub_of(job, rows, item);
    if (!hub.parts) return;
    for (place.sample = blockIdx.y; place.sample < job.problem.batch; place.sample += gridDim.y) {
      const Partials<T, State> partials(job, place, rows);
      State state = State::empty();
#pragma unroll 4
      for (int part = 0; part < hub.parts; ++part) state.merge(partials.load(hub.begin + part));
      state.finish(job, place, hub.row);
    }
  }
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

// A mask's rows are cut into chunks of at least this many words, until a pass has this many threads. Shorter
// chunks and more threads fill a GPU better, and need more scratch and a longer merge.
constexpr int64_t kMinChunkWords = 8, kEnoughThreads = 1 << 17;

// `share_out` for a walk over `rows`, which are the job's own. A mask has no plan, so this cuts its rows.
inline dim3 share_out_rows(const Context& context, Job& job, Rows& rows, int64_t max_threads = kMaxThreads) {
  const int64_t batch = job.problem.batch;
  if (!job.problem.is_dense) {
    return share_out(context, job.layout, rows.chunks + rows.count, batch, max_threads);
  }
  const int64_t threads = std::max<int64_t>(1, batch * rows.count * job.layout.threads_per_item());
  const int64_t parts = std::min({job.mask.row_words() / kMinChunkWords, kEnoughThreads / threads,
                                  int64_t(std::sqrt(double(job.mask.columns)))});
  job.layout.row_parts = std::max<int64_t>(1, parts);
  rows.chunks = parts > 1 ? rows.count * parts : 0;
  return share_out(context, job.layout, rows.count * job.layout.row_parts, batch, max_threads);
}

// A job whose pass writes `columns` of each head. A group has the same size in every pass, so that all passes
// add up a score in the same order.
inline Job make_job(const Attention& call, int64_t columns) {
  const Problem& p = call.problem;
  const int64_t pack = pack_size(p.dtype), widest = std::max({p.width, p.channels, p.projected.features});
  Job job{call};
  job.doubles = {ScoreConstants<double>::of<double>(p), p.dropout.scale};
  job.floats = {ScoreConstants<float>::of<float>(p), float(p.dropout.scale)};
  job.head_exceeds_warp = widest > kWarp * pack;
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
  const bool has_terms = p.in.edge_term || p.in.edge_bias || p.in.edge_weight || job.features();
  const bool sums_wide_head = job.head_exceeds_warp && (Score::kHasChannels || kWalk != Walk::kForward);
  return !p.is_dense && !has_terms && !job.grads.attention && !sums_wide_head &&
         (value_is_src || !Score::kSrcIsValue);
}

// To keep the build short, float64 and the pass that returns the weights have no lean Variant.
template <Walk kWalk, class Score, class F>
void with_variant_of(Score, const Job& job, F f) {
  with_dtype(job.problem.dtype, [&](auto stored) {
    using T = decltype(stored);
    if constexpr (!std::is_same_v<T, double> && kWalk != Walk::kWeights) {
      if (fits_lean<kWalk, Score>(job)) return f(Variant<T, Score, true>{});
    }
    if constexpr (Score::kHasChannels && !Score::kIsActivated) {
      if (job.problem.projected.features) return f(Variant<T, Score, false, true>{});
    }
    return f(Variant<T, Score, false>{});
  });
}

// Calls f with the Variant that the job needs.
template <Walk kWalk, class F>
void with_variant(const Job& job, F f) {
  with_score(job.problem, [&](auto score) { with_variant_of<kWalk>(score, job, f); });
}

// Queues a pass on a grid from `share_out_rows` and, if the graph has hubs, their merge.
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
