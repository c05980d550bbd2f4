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

// A dense graph. Row i has the neighbour j if bit j % 32 of its word j / 32 is set.
struct Mask {
  const uint32_t* words = nullptr;  // [batch or 1, rows, row_words()], and null for all pairs
  // [batch or 1, targets], or null: `Mask.is_level` in fastgat/graph/mask.py, the targets whose scores are 0.
  const uint8_t* is_level = nullptr;
  int64_t rows = 0, columns = 0;
  bool is_shared = true;       // by all samples
  bool is_transposed = false;  // whether the rows are the sources

  FASTGAT_INLINE int64_t row_words() const { return (columns + 31) / 32; }
  FASTGAT_INLINE const uint32_t* row(int64_t sample, int64_t index) const {
    return words + ((is_shared ? 0 : sample * rows) + index) * row_words();
  }
};

struct Attention {
  Problem problem;
  Mask mask;  // the graph, if `problem.is_dense`
  GivenKey key;
  // The key as [F, H, padded C], in which neighbouring threads read neighbouring packs.
  const void* key_by_feature = nullptr;
};

// The passes below take the result of this.
Attention with_key_by_feature(Context& context, Attention call);

// `problem.sums` may be given only to a plain call of GAT on a sparse graph whose heads each fit in a warp.
void forward(Context& context, const Attention& call, const View& out);
void weights(Context& context, const Attention& call, const View& attention);

// What the walk over targets leaves in scratch for the walk over sources.
struct Handover {
  void* targets;  // all that a source needs to know of each target
  Mask by_source;
};

// Backward is these two in turn.
Handover backward_targets(Context& context, const Attention& call, const Gradients& grads);
void backward_sources(Context& context, const Attention& call, const Gradients& grads, const Handover& given);

// On a dense graph the weights and `dots` have an entry for each pair, and a winner is named by its source.
struct Aggregation {
  Gather gather;
  bool is_dense;
  Mask mask;
  bool is_by_source;  // whether the mask must be transposed
};

void gather(Context& context, const Aggregation& call, const View& out, const View& winner);
void edge_dots(Context& context, const Aggregation& call, const View& own, const View& dots);

// A matrix whose entries are read as unsigned integers. One is an edge if it has a bit of `magnitude`, and is
// at most `largest`.
struct Adjacency {
  const void* data;
  int64_t entry_bytes, rows, columns, row_stride, column_stride;
  int64_t magnitude, largest;
  int64_t loop_period;  // unless it is 0, row i also gets the column i % loop_period
};

// Fills the words of a `Mask`. With `is_level`, a row without edges gets all columns, and is marked there.
void pack(Context& context, const Adjacency& adj, uint32_t* words, bool* is_level);

}  // namespace fastgat::cuda
