// The edge programs' part of fastgat._cpu.
#pragma once

#include <pybind11/pybind11.h>

namespace fastgat::cpu::program {

void bind(pybind11::module_& m);

}  // namespace fastgat::cpu::program
