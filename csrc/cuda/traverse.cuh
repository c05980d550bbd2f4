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

// What a pass does unless it says otherwise.
template <class Stored, Walk kWhich>
struct PassBase {
  using T = Stored;
  static constexpr Walk kWalk = kWhich;
  // Blocks that must fit on a multiprocessor, which bounds the registers. 0 leaves that to ptxas.
  static constexpr int kMinBlocks = 0;

  FASTGAT_DEVICE void begin_item(const Slots&) {}
  FASTGAT_DEVICE void end_thread(const Job&, const Lane<T>&) {}
};

// One thread's states in scratch. A word of neighbouring threads is contiguous.
template <class T, class State>
struct Partials {
  using S = Sum<T>;
  static constexpr int kWords = sizeof(State) / sizeof(S);
  static_assert(sizeof(State) % sizeof(S) == 0);
  const int64_t pitch;
  S* const first;

  FASTGAT_DEVICE Partials(const Job& job, const Lane<T>& lane)
      : pitch(job.layout.threads_per_item()),
        first(static_cast<S*>(job.partials) + lane.sample * job.probes * kWords * pitch + lane.index) {}

  FASTGAT_DEVICE void store(int64_t probe, const State& state) const {
    S words[kWords];
    memcpy(words, &state, sizeof(State));
    FASTGAT_UNROLL
    for (int i = 0; i < kWords; ++i) first[(probe * kWords + i) * pitch] = words[i];
  }
  FASTGAT_DEVICE State load(int64_t probe) const {
    S words[kWords];
    FASTGAT_UNROLL
    for (int i = 0; i < kWords; ++i) words[i] = first[(probe * kWords + i) * pitch];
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

template <class Pass>
__global__ void __launch_bounds__(kBlock, Pass::kMinBlocks) traverse(const Job job) {
  using T = typename Pass::T;
  const Layout& layout = job.layout;
  const Rows& rows = Pass::kWalk == Walk::kSources ? job.problem.by_src : job.problem.by_dst;
  Lane<T> lane(layout);
  Pass pass{};
  // These bounds are the same in all threads: one without an item still takes part in the shuffles.
  for (lane.sample = blockIdx.y; lane.sample < job.problem.batch; lane.sample += gridDim.y) {
    for (int64_t first = 0; first < layout.items; first += layout.workers) {
      const int64_t item = first + lane.worker;
      const bool has_item = lane.worker < layout.workers && item < layout.items;
      const Span span = has_item ? span_of(rows, job.probes, item) : Span{};
      const typename Pass::Walker edges(job, lane, span);
      pass.begin_item(edges);
      if constexpr (Pass::kWalk == Walk::kWeights) {
        walk(edges, pass);
      } else {
        using State = typename Pass::State;
        pass.state = State::empty();
        walk(edges, pass);
        if (has_item && item < job.probes) {
          if (lane.sample == 0 && lane.index == 0) job.probe_rows[item] = span.row;
          if (span.is_real()) Partials<T, State>(job, lane).store(item, pass.state);
        } else if (span.is_real()) {
          pass.state.finish(job, lane, span.row);
        }
      }
    }
  }
  if (lane.worker < layout.workers) pass.end_thread(job, lane);
}

// Item i looks at probe i * step. With a step of 1, each run of kFanIn chunks is merged into its first, which
// finishes most hubs. With a step of kFanIn, the runs of a longer hub are merged by the first item inside it.
template <class T, class State>
__global__ void __launch_bounds__(kBlock) merge_hubs(const Job job, const Rows rows, const int step) {
  const Layout& layout = job.layout;
  Lane<T> lane(layout);
  if (lane.worker >= layout.workers) return;
  for (int64_t item = lane.worker; item < layout.items; item += layout.workers) {
    const int row = job.probe_rows[item * step];
    if (row < 0) continue;
    const Hub hub = slots_of(rows, row);
    const int chunk = item * step - hub.first_probe(), count = hub.count();
    if (step == 1 ? chunk % kFanIn != 0 : count <= kFanIn || chunk >= kFanIn) continue;
    const int begin = step == 1 ? chunk : 0,
              end = step == 1 && chunk + kFanIn < count ? chunk + kFanIn : count;
    for (lane.sample = blockIdx.y; lane.sample < job.problem.batch; lane.sample += gridDim.y) {
      const Partials<T, State> partials(job, lane);
      State state = State::empty();
#pragma unroll 4
      for (int c = begin; c < end; c += step) state.merge(partials.load(hub.first_probe() + c));
      if (end - begin == count) {
        state.finish(job, lane, row);
      } else {
        partials.store(hub.first_probe() + begin, state);
      }
    }
  }
}

inline int64_t divide_up(int64_t n, int64_t divisor) { return (n + divisor - 1) / divisor; }

template <class... Arguments>
void launch(const Context& context, dim3 grid, void (*kernel)(Arguments...), Arguments... arguments) {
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

// A job whose pass writes `columns` of each head. Groups are as large in every pass, so that sums agree.
inline Job make_job(const Problem& p, int64_t columns) {
  const int64_t pack = pack_size(p.dtype), widest = std::max(p.width, p.channels);
  Job job{};
  job.problem = p;
  job.doubles = {{p.slope_above, p.slope_below}, p.dropout.scale};
  job.floats = {{float(p.slope_above), float(p.slope_below)}, float(p.dropout.scale)};
  job.is_wide = widest > kWarp * pack;
  job.probes = p.num_edges >= 2 * kChunk ? divide_up(p.num_edges, kChunk) : 0;
  Layout& layout = job.layout;
  while ((pack << layout.log_group) < std::min(widest, kWarp * pack)) ++layout.log_group;
  if (p.heads * widest > kMaxThreads / 2) {
    throw std::invalid_argument("the cuda backend takes at most 2^29 features per node (heads × width)");
  }
  layout.tiles = std::max<int64_t>(1, divide_up(columns, kWarp * pack));
  layout.groups = p.heads * layout.tiles;
  return job;
}

// Calls f with the Variant that the job needs.
template <Walk kWalk, class F>
void with_variant(const Job& job, F f) {
  const Problem& p = job.problem;
  const View &value = p.in.value, &src = p.in.src;
  const bool value_is_src = value.data == src.data && value.row_stride == src.row_stride &&
                            value.batch_stride == src.batch_stride && p.width == p.channels;
  const bool has_terms = p.in.edge_term || p.in.edge_bias || p.in.edge_weight || job.grads.attention;
  const bool sums_columns = p.is_v2() || kWalk != Walk::kForward;
  const bool is_plain = !has_terms && !(p.is_dense && p.dropout.seed) && !(job.is_wide && sums_columns) &&
                        (!p.is_v2() || value_is_src);
  with_dtype(p.dtype, [&](auto stored) {
    using T = decltype(stored);
    if constexpr (!std::is_same_v<T, double> && kWalk != Walk::kWeights) {
      if (is_plain) return p.is_v2() ? f(Variant<T, true, true>{}) : f(Variant<T, false, true>{});
    }
    return p.is_v2() ? f(Variant<T, true, false>{}) : f(Variant<T, false, false>{});
  });
}

// Queues a pass on a grid from `share_out`, and the merges of its hubs. Whether there are any is known only
// on the device, so what is launched depends on the number of edges alone.
template <class Pass>
void run_pass(const Context& context, Job job, dim3 grid) {
  using State = typename Pass::State;
  const Problem& p = job.problem;
  if (job.probes) {
    // One allocation, as each is a call into Python. States are multiples of 4 bytes.
    const int64_t bytes = p.batch * job.probes * job.layout.threads_per_item() * sizeof(State);
    job.partials = context.scratch(bytes + job.probes * sizeof(int32_t));
    job.probe_rows = reinterpret_cast<int32_t*>(static_cast<char*>(job.partials) + bytes);
  }
  launch(context, grid, traverse<Pass>, job);
  for (const int step : {1, kFanIn}) {
    if (job.probes <= step) break;
    grid = share_out(context, job.layout, divide_up(job.probes, step), p.batch);
    const Rows rows = Pass::kWalk == Walk::kSources ? p.by_src : p.by_dst;
    launch(context, grid, merge_hubs<typename Pass::T, State>, job, rows, step);
  }
}

}  // namespace fastgat::cuda
