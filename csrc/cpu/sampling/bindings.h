// The samplers' part of fastgat._cpu.
#pragma once

#include <pybind11/pybind11.h>

namespace fastgat::cpu::sampling {

void bind(pybind11::module_& m);

}  // namespace fastgat::cpu::sampling
