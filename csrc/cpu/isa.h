// The choice among the builds of csrc/cpu/simd.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace fastgat::cpu {

std::vector<std::string> instruction_sets();  // those that this processor runs, best first
std::string instruction_set();
void select_instruction_set(const std::string& name);
const Kernels& kernels();

}  // namespace fastgat::cpu
