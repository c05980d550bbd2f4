#include "cpu/sampling/walks.h"

#include <sys/mman.h>

#include "cpu/sampling/tasks.h"

namespace fastgat::cpu::sampling {
namespace {

// A task's lanes drain at its end, so it holds at least two rounds of walks and about this many steps.
constexpr int64_t kStepsPerTask = 1 << 14;

// Faulting in a large fresh result 4 KB at a time can take longer than the walks.
void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + kPage - 1) / kPage, end = (uintptr_t(data) + bytes) / kPage;
  if (begin + 1 < end) madvise(reinterpret_cast<void*>(begin * kPage), (end - begin) * kPage, MADV_HUGEPAGE);
#endif
}

}  // namespace

void random_walks(const Table& table, const WalkRule& rule, const int32_t* starts, int64_t count,
                  int64_t* out, int threads) {
  const int64_t width = rule.length + 1, grain = std::max<int64_t>(2 * kLanes, kStepsPerTask / width);
  ask_for_huge_pages(out, count * width * sizeof(int64_t));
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
