// The messages of `aggregate`, as views. `Gather` in fastgat/backends/interface.py states their meaning.
#pragma once

#include "common/problem.h"

namespace fastgat {

enum class Reduce { kSum, kMean, kMax };

struct Gather {
  DType dtype;
  Reduce reduce;
  int64_t batch, num_edges;
  int64_t width;  // F
  Rows rows;
  View features;               // [batch, neighbors, F]
  View weight, scale, chosen;  // by edge, by neighbor, and by neighbor and feature; each may be absent
};

}  // namespace fastgat
