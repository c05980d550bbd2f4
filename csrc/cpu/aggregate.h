// Sum, mean and max over each row's messages, and the per-edge products of their backward pass.
#pragma once

#include "common/gather.h"
#include "cpu/kernels.h"

namespace fastgat::cpu {

// The partial result of a hub's chunk is F sums, and for a maximum then the F winning edges.
struct GatherJob {
  Gather call;
  View out, winner;  // of a gather
  View own, dots;    // of edge_dots
};

struct GatherKernels {
  void (*tile)(const GatherJob&, const Tile&);
  void (*merge)(const GatherJob&, const Hub&);
  void (*dots)(const GatherJob&, const Tile&);
};

void gather(const Gather& call, const View& out, const View& winner, int threads);
void edge_dots(const Gather& call, const View& own, const View& dots, int threads);

}  // namespace fastgat::cpu
