// What suits the processor: a build of csrc/cpu/simd, and a kind of store.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace fastgat::cpu {

std::vector<std::string> instruction_sets();  // those that this processor runs, best first
std::string instruction_set();
void select_instruction_set(const std::string& name);
const Kernels& kernels();

bool is_amd();

bool may_stream();
bool allow_streaming(bool allowed);  // for tests; returns the previous setting

}  // namespace fastgat::cpu
