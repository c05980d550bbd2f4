#include "cpu/threads.h"

#include <atomic>
#include <chrono>
#include <thread>

#include "cpu/team.h"

namespace fastgat::cpu {
namespace {

// The main thread has no task left, but must go on looking for signals while the others finish long ones. It
// spends the first milliseconds as it would at the barrier.
void wait_for_others(const std::atomic<int>& working) {
  using namespace std::chrono;
  for (const auto start = steady_clock::now(); working && !is_interrupted();) {
    if (steady_clock::now() - start < 20ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(200us);
    }
  }
}

// A thread starts on its own share of the tasks, and then helps with the others. So a row tends to stay with
// one core and its caches from pass to pass, and in torch's loops, which are cut the same way.
void share_out(int64_t tasks, int threads, const std::function<void(int64_t, int)>& f) {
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
  const auto work = [&](int thread) {
    work_for_main_thread(is_for_main);
    ++working;
    for (int i = 0; i < count; ++i) {
      Share& share = shares[(thread + i) % count];
      // Reading first keeps the threads from contending for a finished share.
      for (int64_t task; share.next < share.end && !is_interrupted() && (task = share.next++) < share.end;) {
        f(task, thread);
      }
    }
    --working;
    if (is_for_main && thread == 0) wait_for_others(working);
  };
  // Always the whole team: libgomp ends the threads that a smaller team leaves out.
  run_team(threads, std::cref(work));
}

}  // namespace

void run_tasks(int64_t tasks, int threads, const std::function<void(int64_t, int)>& f) {
  if (threads > 1 && tasks > 1 && can_run_team()) {
    share_out(tasks, threads, f);
  } else {
    for (int64_t task = 0; task < tasks && !is_interrupted(); ++task) f(task, 0);
  }
  throw_if_interrupted();
}

}  // namespace fastgat::cpu
