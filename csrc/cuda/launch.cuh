// Launching a kernel, and the grid of one whose threads each take entries of a flat range.
#pragma once

#include <algorithm>

#include "cuda/check.h"
#include "cuda/layout.cuh"

namespace fastgat::cuda {

FASTGAT_INLINE int64_t divide_up(int64_t n, int64_t divisor) { return (n + divisor - 1) / divisor; }

template <class... Arguments>
void launch(const Context& context, dim3 grid, void (*kernel)(Arguments...), Arguments... arguments) {
  if (context.is_measuring) return;
  void* addresses[] = {&arguments...};
  const auto stream = static_cast<cudaStream_t>(context.stream);
  check(cudaLaunchKernel(kernel, grid, dim3(kBlock), addresses, 0, stream), "launch a CUDA kernel");
}

// For a loop `for (i = first_index(); i < count; i += index_step())`.
inline dim3 flat_grid(const Context& context, int64_t count) {
  return dim3(std::clamp<int64_t>(divide_up(count, kBlock), 1, context.max_blocks_x));
}
FASTGAT_DEVICE int64_t first_index() { return int64_t(blockIdx.x) * kBlock + threadIdx.x; }
FASTGAT_DEVICE int64_t index_step() { return int64_t(gridDim.x) * kBlock; }

}  // namespace fastgat::cuda
