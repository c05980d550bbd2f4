#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace fastgat::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("fastgat could not ") + action + ": " + cudaGetErrorString(status));
}

}  // namespace fastgat::cuda
