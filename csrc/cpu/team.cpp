#include "cpu/team.h"

#include <exception>
#include <thread>
#include <type_traits>
#include <vector>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace fastgat::cpu {
namespace {

using Work = const std::function<void(int)>;

// Where a parallel region stands in the source, as LLVM's and Intel's runtimes expect it (`ident_t`).
struct Location {
  int32_t reserved_1 = 0, flags = 2, reserved_2 = 0, reserved_3 = 0;
  const char* source = ";unknown;unknown;0;0;;";
};

// The functions that compilers call for `#pragma omp parallel`.
struct OpenMp {
  int (*thread_number)();
  // GCC's entry point, which every runtime has on Linux and macOS.
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  // Clang's entry points, since Intel's runtime for Windows lacks GCC's.
  int32_t (*global_number)(Location*);
  void (*push_threads)(Location*, int32_t global_number, int32_t threads);
  void (*fork_call)(Location*, int32_t arguments, void (*body)(int32_t*, int32_t*, void*), ...);

  bool is_whole() const {
    return thread_number && (parallel || (global_number && push_threads && fork_call));
  }
} openmp;

bool is_forked_child = false;
#ifndef _WIN32
[[maybe_unused]] const int watches_forks = pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
#endif

void do_share(void* work) noexcept { (*static_cast<Work*>(work))(openmp.thread_number()); }

void run_on_own_threads(int threads, Work& work) {
  std::vector<std::thread> others;
  try {
    for (int thread = 1; thread < threads; ++thread) others.emplace_back(std::cref(work), thread);
  } catch (const std::exception&) {
    // The system has no more threads to give, so those that did start share the work.
  }
  work(0);
  for (std::thread& other : others) other.join();
}

}  // namespace

bool use_openmp(const std::function<uintptr_t(const std::string&)>& find) {
  const auto look_up = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(find(name));
  };
  look_up(openmp.thread_number, "omp_get_thread_num");
  look_up(openmp.parallel, "GOMP_parallel");
  look_up(openmp.global_number, "__kmpc_global_thread_num");
  look_up(openmp.push_threads, "__kmpc_push_num_threads");
  look_up(openmp.fork_call, "__kmpc_fork_call");
  return openmp.is_whole();
}

bool can_run_team() { return !is_forked_child; }

void run_team(int threads, Work& work) {
  if (!openmp.is_whole()) return run_on_own_threads(threads, work);
  void* const data = const_cast<std::remove_const_t<Work>*>(&work);
  if (openmp.parallel) return openmp.parallel(do_share, data, threads, 0);
  static Location location;
  openmp.push_threads(&location, openmp.global_number(&location), threads);
  openmp.fork_call(&location, 1, [](int32_t*, int32_t*, void* given) { do_share(given); }, data);
}

}  // namespace fastgat::cpu
