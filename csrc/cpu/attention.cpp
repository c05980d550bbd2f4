// Runs the passes of a call: finds memory for them, and hands their tiles to threads.
#include "cpu/attention.h"

#include <cstring>
#include <utility>

#include "cpu/doubts.h"
#include "cpu/isa.h"
#include "cpu/schedule.h"

namespace fastgat::cpu {
namespace {

// Keeping each edge's dots saves one gather of the rows, for a scattered write and two reads. That pays for
// wide heads, and sooner at a low degree, where a row is seldom still in a cache.
bool is_worth_keeping_dots(int64_t head_bytes, int64_t edges, int64_t targets) {
  return edges > 0 && head_bytes >= (edges <= 16 * targets ? 128 : 256);
}

// It does not ask whether sums were saved: a compiled call saves none, and must give the same bits.
Method choose_method(const Problem& p, const Gradients& grads) {
  const Inputs& in = p.in;
  const bool has_terms = in.edge_term || in.edge_bias || in.edge_weight || grads.attention;
  if (p.dtype == DType::kFloat64 || p.is_v2() || has_terms) return Method::kGeneral;
  const bool is_narrow = std::min<int64_t>(p.heads, 8) * p.width <= kMaxPlainRow;
  const int64_t head_bytes =
      with_dtype(p.dtype, [&](auto stored) { return p.width * int64_t(sizeof stored); });
  const int64_t targets = p.by_dst.count, features = p.batch * targets * p.heads * p.width;
  const bool suits_sums = is_narrow && is_worth_saving_sums(features, head_bytes, p.num_edges, targets);
  if (grads.out && !suits_sums && is_worth_keeping_dots(head_bytes, p.num_edges, targets))
    return Method::kKeptDots;
  return is_narrow ? Method::kPlain : Method::kGeneral;
}

// A result that the cores' own caches cannot hold would only push the gathered rows out of them, and an
// ordinary store reads its cache line first. Streaming needs rows of whole lines.
bool is_worth_streaming(const Problem& p, const Rows& rows, int threads) {
  const auto fills_lines = [&](int64_t width) { return width % 16 == 0 || (width == 8 && p.heads % 2 == 0); };
  const int64_t bytes = 4 * p.batch * rows.count * p.heads * p.width;
  return may_stream() && p.dtype == DType::kFloat32 && fills_lines(p.width) && fills_lines(p.channels) &&
         bytes >= int64_t(std::max(threads, 2)) << 20;
}

// Streamed stores are not ordered with the store that tells another thread of them.
void finish_streaming() {
#ifdef __SSE__
  __builtin_ia32_sfence();
#endif
}

// More tasks balance the threads better, but each begins with a search, and with its rows not yet requested.
constexpr int64_t kTasksPerThread = 32;

class Runner {
 public:
  Runner(const Problem& p, const Gradients& grads, Method method, int threads)
      : build_(kernels()),
        passes(build_.attention(p, method)),
        sum_bytes(p.dtype == DType::kFloat64 ? 8 : 4),
        job(make_job(p, grads)),
        threads_(threads),
        is_plain_(method == Method::kPlain),
        // The odd multiple of a cache line keeps the arrays out of each other's cache sets.
        edge_bytes_(round_up(std::min(p.num_edges, kMaxTileEdges) * build_.vector_bytes, 64) + 576),
        row_bytes_(kMaxRuns * build_.vector_bytes),
        sums_bytes_(round_up(std::max(p.width, p.channels), kMaxLanes) * build_.vector_bytes *
                    (is_plain_ ? kMaxRuns : 1)),
        thread_bytes_(Scratch::kEdgeArrays * edge_bytes_ + Scratch::kRowArrays * row_bytes_ +
                      2 * sums_bytes_),
        memory_(threads * thread_bytes_) {
    job.streams = is_worth_streaming(p, grads.out ? p.by_src : p.by_dst, threads);
  }

  Schedule schedule(const Rows& rows) const {
    const Problem& p = job.problem;
    const bool has_long_tiles = is_plain_ && p.heads * p.width <= kMaxPlainRow / 2;
    return {rows, p.batch, p.heads * (p.width + p.channels), job.partial.size, sum_bytes,
            has_long_tiles ? kPlainTileEdges : kTileEdges,
            // Only the gradient of att is summed by task, so only its cuts must not follow the thread count.
            p.is_v2() ? Schedule::kMaxTasks : kTasksPerThread * threads_};
  }

  // `d_att`, if given, takes H * C sums from each task.
  void run(const Pass& pass, const Schedule& schedule, bool hubs_only = false, char* d_att = nullptr) const {
    const int64_t att_bytes = job.problem.heads * job.problem.channels * sum_bytes;
    parallel_for(schedule.num_tasks(hubs_only), threads_, [&](int64_t task, int thread) {
      Scratch scratch = scratch_of(thread);
      if (d_att) scratch.d_att = std::memset(d_att + task * att_bytes, 0, att_bytes);
      schedule.for_each_tile(task, [&](const Tile& tile) { pass.tile(job, tile, scratch); });
      if (job.streams) finish_streaming();
    });
    if (pass.merge) schedule.for_each_hub(threads_, [&](const Hub& hub) { pass.merge(job, hub); });
  }

  // The plain kernels' pass over sources, which tells where it rounded too much.
  DoubtfulRows run_with_doubts(const Pass& pass, const Schedule& schedule) {
    Doubts doubts(job, threads_);
    job.doubts = doubts.view();
    for_each_tile(schedule, [&](const Tile& tile, Scratch scratch, int thread) {
      scratch.peaks = doubts.peaks(thread);
      pass.tile(job, tile, scratch);
    });
    schedule.for_each_hub(threads_, [&](const Hub& hub) { pass.merge(job, hub); });
    schedule.for_each_hub(1, [&](const Hub& hub) { doubts.note_hub(hub); });
    job.doubts = {};
    return doubts.doubtful_rows();
  }

  // Only on the rows that `flags` [batch, rows] marks.
  void run_on(const std::vector<uint8_t>& flags, const Pass& pass, const Schedule& schedule) const {
    const auto is_marked = [&, rows = flags.size() / job.problem.batch](int64_t sample, int64_t row) {
      return flags[sample * rows + row];
    };
    for_each_tile(schedule, [&](const Tile& tile, const Scratch& scratch, int) {
      for (int64_t r = 0; r < tile.rows; ++r) {
        if (is_marked(tile.sample, tile.first_row + r)) pass.tile(job, tile.only_row(r), scratch);
      }
    });
    schedule.for_each_hub(threads_, [&](const Hub& hub) {
      if (is_marked(hub.sample, hub.row)) pass.merge(job, hub);
    });
  }

 private:
  const Kernels& build_;

 public:
  const AttentionKernels passes;
  const int64_t sum_bytes;
  Job job;

 private:
  Job make_job(const Problem& p, const Gradients& grads) const {
    const int64_t pitch = round_up(p.heads, build_.vector_bytes / sum_bytes);
    const int64_t features = 5 * pitch + p.heads * p.width;
    const int64_t size = round_up(features + p.heads * (p.is_v2() ? p.channels : p.width), kMaxLanes);
    return {
        p,      grads, {}, pitch, {{0, pitch, 2 * pitch, 3 * pitch, 4 * pitch}, 5 * pitch, features, size},
        nullptr};
  }

  template <class F>
  void for_each_tile(const Schedule& schedule, F f) const {
    parallel_for(schedule.num_tasks(), threads_, [&](int64_t task, int thread) {
      const Scratch scratch = scratch_of(thread);
      schedule.for_each_tile(task, [&](const Tile& tile) { f(tile, scratch, thread); });
      if (job.streams) finish_streaming();
    });
  }

  Scratch scratch_of(int thread) const {
    char* next = memory_.data() + thread * thread_bytes_;
    Scratch scratch{};
    for (void*& array : scratch.per_edge) array = std::exchange(next, next + edge_bytes_);
    for (void*& array : scratch.per_row) array = std::exchange(next, next + row_bytes_);
    for (void*& array : scratch.sums) array = std::exchange(next, next + sums_bytes_);
    return scratch;
  }

  int threads_;
  bool is_plain_;
  int64_t edge_bytes_, row_bytes_, sums_bytes_, thread_bytes_;
  Buffer memory_;
};

}  // namespace

bool is_worth_saving_sums(int64_t features, int64_t head_bytes, int64_t edges, int64_t targets) {
  // Kept dots also gather once, and with so few edges they are less to write and read than the sums.
  if (edges <= 8 * targets && is_worth_keeping_dots(head_bytes, edges, targets)) return false;
  return 8 * features <= 32 << 20;  // a larger call keeps the memory instead
}

void forward(const Problem& problem, const View& out, const View& sums, int threads) {
  Runner runner(problem, {}, choose_method(problem, {}), threads);
  runner.job.sums = sums;
  runner.job.result = out;
  runner.run(runner.passes.forward, runner.schedule(problem.by_dst));
}

void weights(const Problem& problem, const View& attention, int threads) {
  Runner runner(problem, {}, Method::kGeneral, threads);
  runner.job.result = attention;
  runner.run(kernels().weights(problem.dtype), runner.schedule(problem.by_dst));
}

void backward(const Problem& problem, const Gradients& grads, const View& sums, int threads) {
  const Method method = choose_method(problem, grads);
  Runner runner(problem, grads, method, threads);
  runner.job.sums = sums;
  const Buffer targets((problem.batch * problem.by_dst.count * kTargetFields * runner.job.pitch + kMaxLanes) *
                       runner.sum_bytes);
  runner.job.targets = targets.data();

  const Schedule by_dst = runner.schedule(problem.by_dst);
  // Its chunks leave their shares of d_value for the merge of the last pass.
  const Schedule by_src = runner.schedule(problem.by_src);
  const int64_t att_size = problem.heads * problem.channels, shares = by_dst.num_tasks();
  const Buffer d_att(shares * att_size * runner.sum_bytes);
  const bool keeps_dots = method == Method::kKeptDots;
  const int64_t dots_size = problem.num_edges * problem.heads;
  const Buffer dots(keeps_dots * problem.batch * dots_size * runner.sum_bytes);
  if (keeps_dots) {
    runner.job.dots = {dots.data(), dots_size, problem.heads, 1};
    runner.run(runner.passes.dots, by_src);
  }
  // The pass over edges finds the deltas of whole rows itself, but a chunk needs its hub's beforehand.
  const bool has_edge_pass = problem.is_v2() || grads.in.edge_term || grads.in.edge_bias;
  runner.run(runner.passes.deltas, by_dst, has_edge_pass);
  if (has_edge_pass) runner.run(runner.passes.edges, by_dst, false, d_att.data());
  if (method == Method::kPlain) {
    const DoubtfulRows doubtful = runner.run_with_doubts(runner.passes.sources, by_src);
    if (doubtful.sources.empty()) return;
    runner.run_on(doubtful.their_targets, runner.passes.exact_deltas, by_dst);
    return runner.run_on(doubtful.sources, runner.passes.exact_sources, by_src);
  }
  runner.run(runner.passes.sources, by_src);

  if (!problem.is_v2()) return;
  with_dtype(problem.dtype, [&](auto stored) {
    using S = Sum<decltype(stored)>;
    add_shares(d_att.data<S>(), shares, att_size, grads.in.att.row<S>(0, 0));
  });
}

}  // namespace fastgat::cpu
