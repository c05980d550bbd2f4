// Cuts a dense problem into slabs and hands them to threads. The thread count plays no part in the cuts.
#include "cpu/dense.h"

#include <vector>

#include "cpu/buffer.h"
#include "cpu/isa.h"
#include "cpu/threads.h"

namespace fastgat::cpu {
namespace {

// More slabs balance more cores, but each copies the sources, and in backward has sums for them too.
constexpr int64_t kForwardTasks = 256, kForwardRows = 128;
constexpr int64_t kBackwardTasks = 64, kBackwardRows = 512, kSourceSumsBytes = 96 << 20;
// A round (see `dense_backward`) has few samples and heads, so it takes shorter slabs to keep all cores busy.
constexpr int64_t kRoundRows = 64;
constexpr int64_t kMergeSources = 512;

// The targets in slabs of equal length, at most `wanted` and of at least `least_rows`.
struct Cut {
  int64_t targets, rows, slabs;

  Cut(int64_t targets, int64_t wanted, int64_t least_rows) : targets(targets) {
    const int64_t count = std::max<int64_t>(std::min(wanted, targets / least_rows), 1);
    rows = divide_up(targets, count * kSlabStep) * kSlabStep;
    slabs = divide_up(targets, rows);
  }
  Slab slab(int64_t sample, int64_t head, int64_t index, char* scratch) const {
    return {sample, head, index * rows, std::min(targets, (index + 1) * rows), scratch};
  }
};

void run_rows(const DenseJob& job, bool is_weights, int threads) {
  const Problem& p = job.problem;
  const DenseKernels tiles = kernels().dense(p, false);
  const Cut cut(p.by_dst.count, divide_up(kForwardTasks, p.batch * p.heads), kForwardRows);
  const Buffer scratch(threads * tiles.scratch_bytes);
  parallel_for(p.batch * p.heads * cut.slabs, threads, [&](int64_t task, int thread) {
    const int64_t unit = task / cut.slabs;
    char* own = scratch.data() + thread * tiles.scratch_bytes;
    const Slab slab = cut.slab(unit / p.heads, unit % p.heads, task % cut.slabs, own);
    (is_weights ? tiles.weights : tiles.forward)(job, slab);
  });
}

}  // namespace

void dense_forward(const DenseJob& job, int threads) { run_rows(job, false, threads); }

void dense_weights(const DenseJob& job, int threads) { run_rows(job, true, threads); }

void dense_backward(const DenseJob& job, int threads) {
  const Problem& p = job.problem;
  const DenseKernels tiles = kernels().dense(p, true);

  // Samples or heads that add to the same gradient of an edge term take turns, in rounds.
  int64_t samples = p.batch, heads = p.heads;  // in a round
  for (const View& grad : {job.grads.in.edge_term, job.grads.in.edge_bias, job.grads.in.edge_weight}) {
    if (grad && !grad.batch_stride) samples = 1;
    if (grad && !grad.head_stride) heads = 1;
  }
  const int64_t units = samples * heads, sums_bytes = tiles.source_sums_bytes;
  const int64_t wanted = std::min(divide_up(kBackwardTasks, units), kSourceSumsBytes / (units * sums_bytes));
  const Cut cut(p.by_dst.count, wanted, units < p.batch * p.heads ? kRoundRows : kBackwardRows);
  const bool merges_later = cut.slabs > 1;

  const Buffer scratch(threads * tiles.scratch_bytes);
  const Buffer sums((merges_later ? units * cut.slabs : threads) * sums_bytes);
  std::vector<double> d_att(p.batch * cut.slabs * p.heads * p.channels);
  for (int64_t first_sample = 0; first_sample < p.batch; first_sample += samples) {
    for (int64_t first_head = 0; first_head < p.heads; first_head += heads) {
      const auto merge = [&](int64_t unit, int64_t begin, int64_t end, char* from) {
        const Slab sources{first_sample + unit / heads, first_head + unit % heads, begin, end, nullptr, from};
        tiles.merge(job, sources, cut.slabs);
      };
      parallel_for(units * cut.slabs, threads, [&](int64_t task, int thread) {
        const int64_t unit = task / cut.slabs, index = task % cut.slabs;
        char* own = scratch.data() + thread * tiles.scratch_bytes;
        Slab slab = cut.slab(first_sample + unit / heads, first_head + unit % heads, index, own);
        slab.source_sums = sums.data() + (merges_later ? task : thread) * sums_bytes;
        slab.d_att = d_att.data() + ((slab.sample * cut.slabs + index) * p.heads + slab.head) * p.channels;
        tiles.backward(job, slab);
        if (!merges_later) merge(unit, 0, p.by_src.count, slab.source_sums);
      });
      const int64_t pieces = merges_later ? divide_up(p.by_src.count, kMergeSources) : 0;
      parallel_for(units * pieces, threads, [&](int64_t task, int) {
        const int64_t unit = task / pieces, begin = task % pieces * kMergeSources;
        merge(unit, begin, std::min(p.by_src.count, begin + kMergeSources),
              sums.data() + unit * cut.slabs * sums_bytes);
      });
    }
  }

  if (!p.in.att) return;
  with_dtype(p.dtype, [&](auto stored) {
    using S = Sum<decltype(stored)>;
    add_shares(d_att.data(), p.batch * cut.slabs, p.heads * p.channels, job.grads.in.att.row<S>(0, 0));
  });
}

}  // namespace fastgat::cpu
