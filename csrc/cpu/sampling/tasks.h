// Parallel loops whose tasks allocate.
#pragma once

#include <atomic>
#include <exception>
#include <vector>

#include "cpu/threads.h"

namespace fastgat::cpu::sampling {

// Calls f(begin, end, scratch) on pieces of [0, count), with one Scratch for each thread. An exception must
// not leave an OpenMP region, so a failed allocation ends the loop and is thrown after it.
template <class Scratch, class F>
void parallel_with(int64_t count, int64_t grain, int threads, F f) {
  struct alignas(128) Padded {
    Scratch scratch;
  };
  std::vector<Padded> own(std::max(threads, 1));
  std::atomic<bool> failed = false;
  parallel_for((count + grain - 1) / grain, threads, [&](int64_t task, int thread) {
    try {
      if (!failed) f(task * grain, std::min(count, (task + 1) * grain), own[thread].scratch);
    } catch (const std::exception&) {
      failed = true;
    }
  });
  if (failed) throw std::bad_alloc();
}

}  // namespace fastgat::cpu::sampling
