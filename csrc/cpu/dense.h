// Attention under a dense mask: the entry points, and what they ask of each instruction set's tiles.
#pragma once

#include "common/problem.h"

namespace fastgat::cpu {

// fastgat/graph/mask.py states the layout. With no words, every pair is an edge.
struct Mask {
  const uint32_t* bits;
  int64_t batch_stride, words;
};

struct DenseJob {
  Problem problem;  // of `by_dst` and `by_src`, only the counts are set
  Mask mask;
  View result;      // the output or the attention weights
  Gradients grads;  // backward only
};

// A task: some targets of one sample and head, against all sources.
struct Slab {
  int64_t sample, head, begin, end;
  char* scratch;
  char* source_sums;  // backward: takes these targets' share of the sources' gradients
  double* d_att;      // backward: takes their share of att's, C sums
};

// Slabs start at multiples of this, which is a whole number of tiles in any build.
constexpr int64_t kSlabStep = 32;

struct DenseKernels {
  int64_t scratch_bytes, source_sums_bytes;
  void (*forward)(const DenseJob&, const Slab&);
  void (*weights)(const DenseJob&, const Slab&);
  void (*backward)(const DenseJob&, const Slab&);
  // Adds up the `slabs` source sums that start at the slab's own, for the sources from begin to end.
  void (*merge)(const DenseJob&, const Slab&, int64_t slabs);
};

void dense_forward(const DenseJob& job, int threads);
void dense_weights(const DenseJob& job, int threads);
void dense_backward(const DenseJob& job, int threads);

}  // namespace fastgat::cpu
