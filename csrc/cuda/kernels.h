// The CUDA kernels as the bindings see them. Each function queues its work and returns without waiting.
#pragma once

#include <functional>

#include "common/gather.h"
#include "common/problem.h"

namespace fastgat::cuda {

struct Context {
  void* stream;
  int64_t max_blocks_x, max_blocks_y;
  // Device memory of so many bytes, which stays valid for the work that this call queues on `stream`.
  std::function<void*(int64_t)> scratch;
};

void forward(const Context& context, const Problem& problem, const View& out);
void weights(const Context& context, const Problem& problem, const View& attention);

// Backward is these two in turn. The first returns what the second needs to know of each target.
void* backward_targets(const Context& context, const Problem& problem, const Gradients& grads);
void backward_sources(const Context& context, const Problem& problem, const Gradients& grads, void* targets);

void gather(const Context& context, const Gather& call, const View& out, const View& winner);
void edge_dots(const Context& context, const Gather& call, const View& own, const View& dots);

}  // namespace fastgat::cuda
