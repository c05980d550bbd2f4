#pragma once

#include <pybind11/pybind11.h>

namespace fastgat::cpu::layer {

void bind(pybind11::module_& m);

}  // namespace fastgat::cpu::layer
