// Ctrl-C during a long call. Python runs its signal handlers on the main thread alone, and only when asked,
// so that thread asks between pieces of work. If a handler raises, all threads of the call stop, and the call
// throws that exception. Its results are then unfinished, and nobody sees them.
#pragma once

#include <cstdint>

namespace fastgat::cpu {

// Call once, with the GIL held.
void watch_signals();

// Whether this thread should drop its work. It costs a reading of the clock, and never throws.
bool is_interrupted();

// The same for the `step`-th turn of a loop, looking only at every `period`-th.
inline bool is_interrupted_at(int64_t step, int64_t period) {
  return (step + 1) % period == 0 && is_interrupted();
}

// Throws what the handler raised, if this is the main thread and one has. Not inside a parallel region.
void throw_if_interrupted();

// Only calls from Python's main thread are interrupted. A worker notes whether its present call is such a
// one.
bool is_main_thread();
void work_for_main_thread(bool is_for_main);

}  // namespace fastgat::cpu
