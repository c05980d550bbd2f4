// Parallel loops on torch's OpenMP pool.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "cpu/interrupt.h"

namespace fastgat::cpu {

void run_tasks(int64_t tasks, int threads, const std::function<void(int64_t, int)>& f);

// Calls f(task, thread) for each task, in no fixed order. f must not throw. On Ctrl-C the remaining tasks are
// dropped and the loop throws, so a long task may return early once `is_interrupted`.
template <class F>
void parallel_for(int64_t tasks, int threads, F f) {
  run_tasks(tasks, threads, std::ref(f));  // a reference spares the allocation of a copy
}

// Calls f(begin, end) on pieces of [0, count) of at most `grain` items.
template <class F>
void parallel_ranges(int64_t count, int64_t grain, int threads, F f) {
  parallel_for((count + grain - 1) / grain, threads,
               [&](int64_t task, int) { f(task * grain, std::min(count, (task + 1) * grain)); });
}

// Adds up the tasks' shares in order, and in double, since there are many.
template <class Share, class S>
void add_shares(const Share* shares, int64_t tasks, int64_t size, S* total) {
  std::vector<double> sums(size);
  for (int64_t task = 0; task < tasks; ++task) {
    for (int64_t i = 0; i < size; ++i) sums[i] += shares[task * size + i];
  }
  std::copy(sums.begin(), sums.end(), total);
}

}  // namespace fastgat::cpu
