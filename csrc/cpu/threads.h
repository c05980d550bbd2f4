// Parallel loops on torch's OpenMP pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace fastgat::cpu {

// Set in a forked child, where the parent's OpenMP threads are gone and a parallel region would hang.
inline bool is_forked_child = false;

// Calls f(task, thread) for each task, in no fixed order. f must not throw.
//
// A thread starts on its own share of the tasks, and then helps with the others. So a row tends to stay with
// one core and its caches from pass to pass, and in torch's loops, which are cut the same way.
template <class F>
void parallel_for(int64_t tasks, [[maybe_unused]] int threads, F f) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1 && !is_forked_child) {
    struct alignas(64) Share {
      std::atomic<int64_t> next;
      int64_t end;
    };
    const int64_t count = std::min<int64_t>(threads, tasks);
    std::vector<Share> shares(count);
    for (int64_t i = 0; i < count; ++i) {
      shares[i].next = tasks * i / count, shares[i].end = tasks * (i + 1) / count;
    }
    // Always the whole team: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(threads)
    for (int thread = omp_get_thread_num(), i = 0; i < count; ++i) {
      Share& share = shares[(thread + i) % count];
      // Reading first keeps the threads from contending for a finished share.
      for (int64_t task; share.next < share.end && (task = share.next++) < share.end;) f(task, thread);
    }
    return;
  }
#endif
  for (int64_t task = 0; task < tasks; ++task) f(task, 0);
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
