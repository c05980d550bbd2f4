#include "cpu/aggregate.h"

#include "cpu/isa.h"
#include "cpu/schedule.h"

namespace fastgat::cpu {
namespace {

void run(const GatherJob& job, int threads) {
  const Gather& g = job.call;
  const GatherKernels found = kernels().gather(g);
  const int64_t partial_size = job.dots ? 0 : g.width * (g.reduce == Reduce::kMax ? 2 : 1);
  const Schedule schedule(g.rows, g.batch, g.width, partial_size, g.dtype == DType::kFloat64 ? 8 : 4);
  const auto kernel = job.dots ? found.dots : found.tile;
  parallel_for(schedule.num_tasks(), threads, [&](int64_t task, int) {
    schedule.for_each_tile(task, [&](const Tile& tile) { kernel(job, tile); });
  });
  if (!job.dots) schedule.for_each_hub(threads, [&](const Hub& hub) { found.merge(job, hub); });
}

}  // namespace

void gather(const Gather& call, const View& out, const View& winner, int threads) {
  run({call, out, winner, {}, {}}, threads);
}

void edge_dots(const Gather& call, const View& own, const View& dots, int threads) {
  run({call, {}, {}, own, dots}, threads);
}

}  // namespace fastgat::cpu
