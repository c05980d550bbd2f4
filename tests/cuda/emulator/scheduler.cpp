// Runs a grid on the calling thread: one block at a time, each of its threads as a fiber. A thread runs until
// it must wait for others, and a warp until it reaches a barrier, so that whatever lacks a barrier goes as
// wrong as it can. FASTGAT_EMULATOR_ORDER=reverse takes blocks, warps and threads from the last to the first.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>

dim3 threadIdx, blockIdx, blockDim, gridDim;

// tests/cuda/counts.py reads and sets this through ctypes.
struct Meter {
  int64_t launches;
  // A warp walks edges for as long as a vote succeeds, and a block stays until its longest warp is done.
  // This is the sum over blocks of their threads times that warp's successful votes.
  int64_t thread_rounds;
  bool skips_kernels;
};
__attribute__((visibility("default"))) Meter emulator_meter;

namespace emulator {
namespace {

constexpr int kWarp = 32, kMaxThreads = 1024, kStackBytes = 256 << 10;

enum class Status { kReady, kInShuffle, kInVote, kAtBarrier, kDone };

struct Fiber {
  void* registers[5];
  void* stack;
  Status status;
  int line, distance;
  unsigned mask;
  uint64_t given, received;
};

Fiber fibers[kMaxThreads], scheduler, *current;
const std::function<void()>* current_kernel;
bool is_reversed;
int64_t rounds[kMaxThreads / kWarp];  // of each warp of the running block

// swapcontext makes a system call at each switch, and the builtins do not. Left uninstrumented, they also
// leave ASan's guards on the waiting stacks in place.
#define FASTGAT_RAW __attribute__((noinline, no_sanitize("address", "undefined")))

void run_fiber();

FASTGAT_RAW void jump_to(Fiber* to) {
  if (to->stack || to == &scheduler) __builtin_longjmp(to->registers, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = to->stack = std::malloc(kStackBytes);
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, run_fiber, 0);
  setcontext(&start);
}

FASTGAT_RAW void switch_between(Fiber* from, Fiber* to) {
  if (!__builtin_setjmp(from->registers)) jump_to(to);
}

uint64_t wait(Status status, unsigned mask = 0, uint64_t given = 0, int distance = 0, int line = 0) {
  Fiber* self = current;
  self->status = status, self->mask = mask, self->given = given, self->distance = distance, self->line = line;
  switch_between(self, &scheduler);
  return self->received;
}

// A fiber serves the same thread of every block.
void run_fiber() {
  while (true) (*current_kernel)(), wait(Status::kDone);
}

[[noreturn]] void fail(const char* what, const Fiber& fiber) {
  std::fprintf(stderr, "CUDA emulator: %s, at line %d in thread %d of block (%u, %u)\n", what, fiber.line,
               int(&fiber - fibers), blockIdx.x, blockIdx.y);
  std::_Exit(1);
}

int in_order(int i, int count) { return is_reversed ? count - 1 - i : i; }

// Completes the shuffle or vote in which `thread` waits, if all whom it names have come.
bool try_exchange(Fiber* warp, int threads, int thread) {
  const Fiber self = warp[thread];
  const auto is_named = [&](int i) { return i < kWarp && (self.mask >> i & 1); };
  if (!is_named(thread)) fail("a thread is missing from its own mask", warp[thread]);
  unsigned ballot = 0;
  for (int i = 0; i < kWarp; ++i) {
    if (!is_named(i)) continue;
    const Fiber& other = warp[i];
    if (i >= threads || other.status != self.status || other.line != self.line || other.mask != self.mask) {
      return false;
    }
    ballot |= unsigned(other.given != 0) << i;
  }
  for (int i = 0; i < kWarp; ++i) {
    if (!is_named(i)) continue;
    const int partner = i ^ warp[i].distance;
    if (!is_named(partner)) fail("a shuffle reads a thread outside its mask", warp[i]);
    warp[i].received = self.status == Status::kInVote ? ballot : warp[partner].given;
    warp[i].status = Status::kReady;
  }
  rounds[(warp - fibers) / kWarp] += self.status == Status::kInVote && ballot;
  return true;
}

// Until each of its threads is done or at a barrier.
void run_warp(Fiber* warp, int threads) {
  for (bool has_ready = true; has_ready;) {
    for (int i = 0; i < threads; ++i) {
      current = warp + in_order(i, threads);
      if (current->status != Status::kReady) continue;
      threadIdx = dim3(current - fibers, 0, 0);
      switch_between(&scheduler, current);
    }
    has_ready = false;
    const Fiber* stuck = nullptr;
    for (int i = 0; i < threads; ++i) {
      if (warp[i].status != Status::kInShuffle && warp[i].status != Status::kInVote) continue;
      if (try_exchange(warp, threads, i)) {
        has_ready = true;
      } else {
        stuck = warp + i;
      }
    }
    if (stuck && !has_ready) fail("divergent shuffle or vote: a thread of its mask never comes", *stuck);
  }
}

void run_block(int threads) {
  const int warps = (threads + kWarp - 1) / kWarp;
  std::fill_n(rounds, warps, 0);
  do {
    for (int i = 0; i < threads; ++i) fibers[i].status = Status::kReady;
    for (int i = 0; i < warps; ++i) {
      const int first = in_order(i, warps) * kWarp;
      run_warp(fibers + first, threads - first < kWarp ? threads - first : kWarp);
    }
    for (int i = 0; i < threads; ++i) {
      if (fibers[i].status == fibers[0].status && fibers[i].line == fibers[0].line) continue;
      fail("divergent barrier", fibers[fibers[i].status == Status::kAtBarrier ? i : 0]);
    }
  } while (fibers[0].status == Status::kAtBarrier);
  emulator_meter.thread_rounds += threads * *std::max_element(rounds, rounds + warps);
}

}  // namespace

cudaError_t run_grid(dim3 grid, dim3 block, cudaStream_t stream, const std::function<void()>& kernel) {
  const auto fits = [](unsigned size, unsigned limit) { return size >= 1 && size <= limit; };
  if (!fits(grid.x, kMaxBlocksX) || !fits(grid.y, kMaxBlocksY) || !fits(block.x, kMaxThreads) ||
      grid.z != 1 || block.y != 1 || block.z != 1) {
    return cudaErrorInvalidConfiguration;
  }
  if (reinterpret_cast<uintptr_t>(stream) != kStream) return cudaErrorInvalidResourceHandle;

  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  ++emulator_meter.launches;
  if (emulator_meter.skips_kernels) return cudaSuccess;
  const char* order = std::getenv("FASTGAT_EMULATOR_ORDER");
  is_reversed = order && !std::strcmp(order, "reverse");
  current_kernel = &kernel, gridDim = grid, blockDim = block;
  for (unsigned i = 0; i < grid.x * grid.y; ++i) {
    const unsigned index = in_order(i, grid.x * grid.y);
    blockIdx = dim3(index % grid.x, index / grid.x, 0);
    run_block(block.x);
  }
  return cudaSuccess;
}

uint64_t shuffle_xor(unsigned mask, uint64_t bits, int distance, int line) {
  return wait(Status::kInShuffle, mask, bits, distance, line);
}

unsigned vote(unsigned mask, bool predicate, int line) {
  return wait(Status::kInVote, mask, predicate, 0, line);
}

void barrier(int line) { wait(Status::kAtBarrier, 0, 0, 0, line); }

}  // namespace emulator
