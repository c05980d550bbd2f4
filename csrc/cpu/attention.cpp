// Runs the passes of a call: finds memory for them, and hands their tiles to threads.
#include "cpu/attention.h"

#include <cstring>
#include <utility>

#include "cpu/isa.h"
#include "cpu/schedule.h"

namespace fastgat::cpu {
namespace {

// Keeping each edge's dots saves one gather of the rows, for a scattered write and two reads. That pays for
// wide heads, and sooner at a low degree, where a row is seldom still in a cache.
bool is_worth_keeping_dots(const Problem& p) {
  const int64_t head_bytes =
      with_dtype(p.dtype, [&](auto stored) { return p.width * int64_t(sizeof stored); });
  const bool is_low_degree = p.num_edges <= 16 * p.by_dst.count;
  return p.num_edges > 0 && head_bytes >= (is_low_degree ? 128 : 256);
}

// It does not ask whether sums were saved: a compiled call saves none, and must give the same bits.
Method choose_method(const Problem& p, const Gradients& grads) {
  const Inputs& in = p.in;
  const bool has_terms = in.edge_term || in.edge_bias || in.edge_weight || grads.attention;
  if (p.dtype == DType::kFloat64 || p.is_v2() || has_terms) return Method::kGeneral;
  const bool is_narrow = std::min<int64_t>(p.heads, 8) * p.width <= kMaxPlainRow;
  const bool has_room_for_sums = 8 * p.batch * p.by_dst.count * p.heads * p.width <= kMaxSumsBytes;
  if (grads.out && !(is_narrow && has_room_for_sums) && is_worth_keeping_dots(p)) return Method::kKeptDots;
  return is_narrow ? Method::kPlain : Method::kGeneral;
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
        memory_(threads * thread_bytes_) {}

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
    });
    if (pass.merge) schedule.for_each_hub(threads_, [&](const Hub& hub) { pass.merge(job, hub); });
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
    const int64_t features = 3 * pitch + p.heads * p.width;
    const int64_t size = round_up(features + p.heads * (p.is_v2() ? p.channels : p.width), kMaxLanes);
    return {p, grads, {}, pitch, {{0, pitch, 2 * pitch}, 3 * pitch, features, size}, nullptr};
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
  const Buffer targets((problem.batch * problem.by_dst.count * 4 * runner.job.pitch + kMaxLanes) *
                       runner.sum_bytes);
  runner.job.targets = targets.data();

  const Schedule by_dst = runner.schedule(problem.by_dst);
  // Its chunks leave their shares of d_value for the merge of the last pass.
  const Schedule by_src = runner.schedule(problem.by_src);
  const int64_t att_size = problem.heads * problem.channels, shares = by_dst.num_tasks() + by_src.num_tasks();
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
  runner.run(runner.passes.sources, by_src, false,
             d_att.data() + by_dst.num_tasks() * att_size * runner.sum_bytes);

  if (!problem.is_v2()) return;
  with_dtype(problem.dtype, [&](auto stored) {
    using S = Sum<decltype(stored)>;
    add_shares(d_att.data<S>(), shares, att_size, grads.in.att.row<S>(0, 0));
  });
}

}  // namespace fastgat::cpu
