// The CUDA kernels as the bindings see them. Each function queues its work and returns without waiting.
#pragma once

#include <algorithm>

#include "common/gather.h"
#include "common/problem.h"

namespace fastgat::cuda {

// A call runs twice: first it only measures the workspace that it takes, and then it launches.
struct Context {
  void* stream;
  int64_t max_blocks_x, max_blocks_y;
  bool is_measuring = true;
  char* workspace = nullptr;
  int64_t taken = 0, most_taken = 0;

  void* take(int64_t bytes) {
    void* start = workspace ? workspace + taken : nullptr;
    taken += (bytes + 15) / 16 * 16;
    most_taken = std::max(most_taken, taken);
    return start;
  }
};

// `problem.sums` may be given only to a plain call of GAT whose heads each fit in a warp.
void forward(Context& context, const Problem& problem, const View& out);
void weights(Context& context, const Problem& problem, const View& attention);

// Backward is these two in turn. The first returns what the second needs to know of each target.
void* backward_targets(Context& context, const Problem& problem, const Gradients& grads);
void backward_sources(Context& context, const Problem& problem, const Gradients& grads, void* targets);

void gather(Context& context, const Gather& call, const View& out, const View& winner);
void edge_dots(Context& context, const Gather& call, const View& own, const View& dots);

}  // namespace fastgat::cuda
