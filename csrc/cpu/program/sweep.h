// Shares a sweep out among threads, and merges their totals.
#pragma once

#include "cpu/program/edges.h"

namespace fastgat::cpu::program {

struct Call {
  End by_dst, by_src;
  std::vector<Tensor> tensors;
  int64_t seed;
  bool is_double;
  int threads;
};

// Fills the tensors that the sweep writes. Where it stores rows of nodes, those without edges get zeros.
void run(const Sweep& sweep, const Call& call);

}  // namespace fastgat::cpu::program
