#include "cpu/sampling/walks.h"

#include "cpu/buffer.h"
#include "cpu/sampling/tasks.h"

namespace fastgat::cpu::sampling {
namespace {

// At a task's end, ever fewer walks take turns. So it holds at least two rounds of them, and about this many
// steps.
constexpr int64_t kStepsPerTask = 1 << 14;

}  // namespace

void random_walks(const Table& table, const WalkRule& rule, const int32_t* starts, int64_t count,
                  int64_t* out, int threads) {
  const int64_t width = rule.length + 1, grain = std::max<int64_t>(2 * kWalkers, kStepsPerTask / width);
  prefer_huge_pages(out, count * width * sizeof(int64_t));
  parallel_with<char>(count, grain, threads, [&](int64_t begin, int64_t end, char) {
    run_walks(
        table, rule, begin, end, [=](int64_t walk) { return int32_t(out[walk * width] = starts[walk]); },
        [=](int64_t walk, int64_t step, int32_t node) { out[walk * width + step] = node; },
        [=](int64_t walk, int64_t steps) {
          std::fill(out + walk * width + steps + 1, out + (walk + 1) * width, -1);
        });
  });
}

}  // namespace fastgat::cpu::sampling
