// Runs the passes of a call: finds memory for them, and hands their tiles to threads.
#include "cpu/attention.h"

#include <atomic>
#include <cstring>
#include <utility>

#include "common/scores/scores.h"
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

// Whether backward keeps <d_out, value> for each edge, as simd/sparse/kept_dots.h describes. This does not
// ask whether forward did save its sums: a compiled call saves none, and must give the same bits.
bool keeps_dots(const Problem& p, const Gradients& grads, bool is_additive) {
  if (p.dtype == DType::kFloat64 || p.has_channels() || !p.is_plain() || grads.attention) return false;
  const int64_t head_bytes =
      with_dtype(p.dtype, [&](auto stored) { return p.width * int64_t(sizeof stored); });
  const int64_t targets = p.by_dst.count, features = p.batch * targets * p.heads * p.width;
  if (is_additive && is_worth_saving_sums(features, head_bytes, p.num_edges, targets, true)) return false;
  return is_worth_keeping_dots(head_bytes, p.num_edges, targets);
}

std::atomic<bool> may_keep_edges = true;

// Whether backward keeps two numbers for each edge and head, as simd/sparse/kept_edges.h describes, so that
// the pass over sources computes no scores. For narrow rows that pays only while the numbers stay in a cache,
// and a very large call saves the memory instead. A score that usually reads the value's own rows has little
// to gain.
bool keeps_edges(const Problem& p) {
  constexpr int64_t kWideChannels = 16, kCachedNumbers = 4 << 20, kMaxNumbers = 64 << 20;
  const bool has_own_rows =
      with_score(p, [](auto score) { return score.kHasChannels && !score.kSrcIsValue; });
  const bool has_long_rows = p.channels >= kWideChannels || p.projected.features;
  const int64_t numbers = 2 * p.batch * p.num_edges * p.heads;
  return may_keep_edges && has_own_rows && 0 < numbers &&
         numbers <= (has_long_rows ? kMaxNumbers : kCachedNumbers);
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
// With GATv2's edge_key, each task holds a whole gradient of it, so there are at most this many tasks.
constexpr int64_t kKeyTasks = 128;

// The fast path takes its longer tiles if a row has up to this many features.
constexpr int64_t kLongTileRow = 128;

class Runner {
 public:
  Runner(const Problem& p, const GivenKey& key, const Gradients& grads, bool is_additive, int threads)
      : build_(kernels()),
        passes(is_additive ? build_.additive(p) : build_.general(p)),
        sum_bytes(p.dtype == DType::kFloat64 ? 8 : 4),
        layouts(p, key),
        job(make_job(p, grads)),
        threads_(threads),
        is_additive_(is_additive),
        thread_bytes_(lay_out_scratch(nullptr).second),
        memory_(threads * thread_bytes_) {
    job.streams = is_worth_streaming(p, grads.out ? p.by_src : p.by_dst, threads);
  }

  Schedule schedule(const Rows& rows) const {
    const Problem& p = job.problem;
    const bool has_long_tiles = is_additive_ && p.heads * p.width <= kLongTileRow;
    // The gradients of att and edge_key are summed task by task. With them, the number of tasks must not
    // follow the thread count, or the bits would.
    const int64_t tasks = job.key.features ? kKeyTasks
                          : p.in.att       ? Schedule::kMaxTasks
                                           : kTasksPerThread * threads_;
    return {rows,
            p.batch,
            p.heads * (p.width + p.channels + p.projected.features),
            job.partial.size,
            sum_bytes,
            has_long_tiles ? kAdditiveTileEdges : kTileEdges,
            tasks};
  }

  // The size, in sums, of a task's share of the parameters' gradients: `Scratch::d_att`.
  int64_t share_size() const {
    const Problem& p = job.problem;
    return p.in.att ? p.heads * p.channels + job.key.has_gradient * layouts.size() : 0;
  }

  // Runs a pass and merges its hubs. `d_att`, if given, takes each task's share of the parameters' gradients.
  void run(const Pass& pass, const Schedule& schedule, bool hubs_only = false, char* d_att = nullptr) const {
    const int64_t att_bytes = share_size() * sum_bytes;
    parallel_for(schedule.num_tasks(hubs_only), threads_, [&](int64_t task, int thread) {
      Scratch scratch = scratch_of(thread);
      if (d_att) scratch.d_att = std::memset(d_att + task * att_bytes, 0, att_bytes);
      schedule.for_each_tile(task, [&](const Tile& tile) { pass.tile(job, tile, scratch); });
      if (job.streams) finish_streaming();
    });
    if (pass.merge) schedule.for_each_hub(threads_, [&](const Hub& hub) { pass.merge(job, hub); });
  }

  // Runs the fast path's pass over sources, and returns the rows where it rounded too much: see cpu/doubts.h.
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

  // Runs a pass only on the rows that `flags` [batch, rows] marks.
  void run_on(const std::vector<uint8_t>& flags, const Pass& pass, const Schedule& schedule) const {
    const auto flag = [&, rows = flags.size() / job.problem.batch](int64_t sample, int64_t row) {
      return &flags[sample * rows + row];
    };
    for_each_tile(schedule, [&](const Tile& tile, const Scratch& scratch, int) {
      const uint8_t *first = flag(tile.sample, tile.first_row), *end = first + tile.rows;
      for (const uint8_t* at = first; (at = next_marked(at, end)) < end; ++at)
        pass.tile(job, tile.only_row(at - first), scratch);
    });
    schedule.for_each_hub(threads_, [&](const Hub& hub) {
      if (*flag(hub.sample, hub.row)) pass.merge(job, hub);
    });
  }

 private:
  const Kernels& build_;

 public:
  const AttentionKernels passes;
  const int64_t sum_bytes;
  const KeyLayouts layouts;
  Job job;

 private:
  Job make_job(const Problem& p, const Gradients& grads) const {
    const int64_t pitch = round_up(p.heads, build_.vector_bytes / sum_bytes);
    PartialLayout at{};
    at.max = at.target_sums = at.d_score = 0;
    at.sum = at.doubt = pitch;
    at.sloped_sum = 2 * pitch;
    at.value = kTargetFields * pitch;
    at.features = at.value + p.heads * p.width;
    at.attr = at.features + p.heads * (p.has_channels() ? p.channels : p.width);
    at.size = round_up(at.attr + p.heads * p.projected.features, kMaxLanes);
    Job made{p, grads, {}, pitch, at, nullptr};
    made.key = layouts.key;
    return made;
  }

  template <class F>
  void for_each_tile(const Schedule& schedule, F f) const {
    parallel_for(schedule.num_tasks(), threads_, [&](int64_t task, int thread) {
      const Scratch scratch = scratch_of(thread);
      schedule.for_each_tile(task, [&](const Tile& tile) { f(tile, scratch, thread); });
      if (job.streams) finish_streaming();
    });
  }

  // A thread's scratch in `memory`, and its size in bytes. Without memory, only the size is of use.
  std::pair<Scratch, int64_t> lay_out_scratch(char* memory) const {
    const Problem& p = job.problem;
    // The odd multiple of a cache line keeps the arrays out of each other's cache sets.
    const int64_t per_edge = round_up(std::min(p.num_edges, kMaxTileEdges) * build_.vector_bytes, 64) + 576;
    const int64_t per_row = kMaxRuns * build_.vector_bytes;
    const int64_t features = round_up(std::max(p.width, p.channels), kMaxLanes) * build_.vector_bytes;
    int64_t used = 0;
    const auto take = [&](int64_t bytes, auto&... arrays) {
      ((arrays = memory ? memory + used : nullptr, used += bytes), ...);
    };
    Scratch s{};
    take(per_edge, s.weights, s.slopes, s.g);
    take(per_row, s.shifts, s.inverse_sums);
    if (is_additive_) {
      take(per_edge, s.dropout_words);
      for (void*& field : s.neighbor_fields) take(per_edge, field);
      for (int i = 0; i < 3 && !p.is_plain(); ++i) take(per_edge, s.terms[i], s.term_factors[i]);
      take(per_row, s.scales, s.centres, s.offsets);
      take(kMaxRuns * features, s.sums, s.sloped_sums);
    } else {
      take(features, s.sums, s.tile_d_att);
      if (job.key.features || (p.has_channels() && p.in.edge_term)) {
        const int64_t edges = std::min(p.num_edges, kMaxTileEdges);
        take(round_up(edges * p.channels * build_.vector_bytes, 64), s.edge_terms, s.d_edge_terms);
        take(round_up(edges * job.key.features * sum_bytes, 64), s.edge_attr);
      }
    }
    return {s, used};
  }
  Scratch scratch_of(int thread) const {
    return lay_out_scratch(memory_.data() + thread * thread_bytes_).first;
  }

  int threads_;
  bool is_additive_;
  int64_t thread_bytes_;
  Buffer memory_;
};

}  // namespace

bool suits_fast_path(bool is_double, int64_t heads, int64_t width, int64_t edges, int64_t targets,
                     bool is_plain) {
  // A wider row in 8 heads costs far more than its scores.
  constexpr int64_t kMaxRow = 256;
  // With fewer edges for each target, edge terms cost less than the sums that the fast path saves.
  constexpr int64_t kMinDegreeWithTerms = 4;
  const bool has_edges = is_plain || width < kMinWidth || edges >= kMinDegreeWithTerms * targets;
  return !is_double && has_edges && std::min<int64_t>(heads, 8) * width <= kMaxRow;
}

bool is_worth_saving_sums(int64_t features, int64_t head_bytes, int64_t edges, int64_t targets,
                          bool is_plain) {
  // Keeping the dots also needs only one gather, and with so few edges they are smaller than the sums.
  if (is_plain && edges <= 8 * targets && is_worth_keeping_dots(head_bytes, edges, targets)) return false;
  return 8 * features <= 32 << 20;  // a larger call saves the memory instead
}

bool allow_keeping_edges(bool allowed) { return may_keep_edges.exchange(allowed); }

void forward(const Problem& problem, const GivenKey& key, const View& out, bool is_additive, int threads) {
  Runner runner(problem, key, {}, is_additive, threads);
  runner.job.result = out;
  runner.run(runner.passes.forward, runner.schedule(problem.by_dst));
}

void weights(const Problem& problem, const GivenKey& key, const View& attention, int threads) {
  Runner runner(problem, key, {}, false, threads);
  runner.job.result = attention;
  runner.run(kernels().weights(problem.dtype), runner.schedule(problem.by_dst));
}

void backward(const Problem& problem, const GivenKey& key, const Gradients& grads, bool is_additive,
              int threads) {
  const bool has_dots = keeps_dots(problem, grads, is_additive);
  is_additive = is_additive && !has_dots;
  Runner runner(problem, key, grads, is_additive, threads);
  const Buffer targets((problem.batch * problem.by_dst.count * kTargetFields * runner.job.pitch + kMaxLanes) *
                       runner.sum_bytes);
  runner.job.targets = targets.data();

  const Schedule by_dst = runner.schedule(problem.by_dst);
  // Both passes over sources share this schedule, since the first leaves its hubs' partial d_value in it for
  // the second to merge.
  const Schedule by_src = runner.schedule(problem.by_src);
  const int64_t att_size = runner.share_size(), shares = by_dst.num_tasks();
  const Buffer d_att(shares * att_size * runner.sum_bytes);
  const int64_t dots_size = problem.num_edges * problem.heads;
  const Buffer dots(has_dots * problem.batch * dots_size * runner.sum_bytes);
  if (has_dots) {
    runner.job.dots = {dots.data(), dots_size, problem.heads, 1};
    runner.run(runner.passes.dots, by_src);
  }
  const bool has_kept = keeps_edges(problem);
  const Buffer kept(has_kept * problem.batch * 2 * dots_size * runner.sum_bytes);
  if (has_kept) runner.job.kept = {kept.data(), 2 * dots_size, 2 * problem.heads, problem.heads};
  // The pass over edges finds the deltas of whole rows itself, but a chunk needs its hub's beforehand.
  const bool has_edge_pass =
      !is_additive && (problem.has_channels() || grads.in.edge_term || grads.in.edge_bias);
  runner.run(runner.passes.deltas, by_dst, has_edge_pass);
  if (has_edge_pass) runner.run(runner.passes.edges, by_dst, false, att_size ? d_att.data() : nullptr);
  if (is_additive) {
    const DoubtfulRows doubtful = runner.run_with_doubts(runner.passes.sources, by_src);
    if (doubtful.sources.empty()) return;
    runner.run_on(doubtful.their_targets, runner.passes.exact_deltas, by_dst);
    return runner.run_on(doubtful.sources, runner.passes.exact_sources, by_src);
  }
  runner.run(has_kept ? runner.passes.kept_sources : runner.passes.sources, by_src);

  if (!problem.in.att) return;
  with_dtype(problem.dtype, [&](auto stored) {
    using S = Sum<decltype(stored)>;
    std::vector<S> total(att_size);
    add_shares(d_att.data<S>(), shares, att_size, total.data());
    const int64_t channels = problem.heads * problem.channels;
    std::copy_n(total.data(), channels, grads.in.att.row<S>(0, 0));
    if (key.gradient) runner.layouts.set_gradient(total.data() + channels);
  });
}

}  // namespace fastgat::cpu
