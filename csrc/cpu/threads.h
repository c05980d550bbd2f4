// Parallel loops on torch's OpenMP pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "cpu/interrupt.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace fastgat::cpu {

// Set in a forked child, where the parent's OpenMP threads are gone and a parallel region would hang.
inline bool is_forked_child = false;

// The main thread has no task left, but must go on looking for signals while the others finish long ones. It
// spends the first milliseconds as it would at the barrier.
inline void wait_for_others(const std::atomic<int>& working) {
  using namespace std::chrono;
  for (const auto start = steady_clock::now(); working && !is_interrupted();) {
    if (steady_clock::now() - start < 20ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(200us);
    }
  }
}

// Calls f(task, thread) for each task, in no fixed order. f must not throw. On Ctrl-C the remaining tasks are
// dropped and the loop throws, so a long task may return early once `is_interrupted`.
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
    const bool is_for_main = is_main_thread();
    std::atomic<int> working = 0;
    // Always the whole team: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(threads)
    {
      const int thread = omp_get_thread_num();
      work_for_main_thread(is_for_main);
      ++working;
      for (int i = 0; i < count; ++i) {
        Share& share = shares[(thread + i) % count];
        // Reading first keeps the threads from contending for a finished share.
        for (int64_t task;
             share.next < share.end && !is_interrupted() && (task = share.next++) < share.end;) {
          f(task, thread);
        }
      }
      --working;
      if (is_for_main && thread == 0) wait_for_others(working);
    }
    return throw_if_interrupted();
  }
#endif
  for (int64_t task = 0; task < tasks && !is_interrupted(); ++task) f(task, 0);
  throw_if_interrupted();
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
