// A team of threads, from the OpenMP runtime that torch has loaded. The module links no runtime and calls
// that one by address. A second one would compete with torch's for the cores, and on macOS and Windows it
// would end the process. So any compiler will do, also one without OpenMP.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace fastgat::cpu {

// `find` gives the address of a function of the runtime, or 0. Returns whether it has all that a team needs.
// If not, each team starts threads of its own. No team may be running.
bool use_openmp(const std::function<uintptr_t(const std::string&)>& find);

// False in a forked child, where the parent's OpenMP threads are gone and a team would hang.
bool can_run_team();

// Calls work(thread) on up to `threads` threads at once, and waits for them. The caller is thread 0.
void run_team(int threads, const std::function<void(int)>& work);

}  // namespace fastgat::cpu
