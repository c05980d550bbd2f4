// Neighbour sampling, and the renumbering that makes a block of a sample.
#pragma once

#include "cpu/sampling/table.h"

namespace fastgat::cpu::sampling {

struct Request {
  const int32_t* targets;
  int64_t count;
  int64_t fanout;  // -1 takes every edge once
  bool replace;
};

// Returns the size of the sample. Its row pointers `ptr` are valid only if that fits in int32.
int64_t count_sample(const Table& table, const Request& request, int32_t* ptr);

// Fills in the source and the parent's edge id of each sampled edge.
void draw_sample(const Table& table, const Request& request, uint64_t seed, const int32_t* ptr,
                 int32_t* source, int32_t* origin, int threads);

// Lists in `nodes` the targets, then the other sources as they first appear, and rewrites `source` to
// positions in that list. Returns its length. `nodes` needs room for count + min(edges, num_nodes) + 1 ids.
int64_t relabel(const int32_t* targets, int64_t count, const int32_t* ptr, int32_t* source, int64_t num_nodes,
                int32_t* nodes);

}  // namespace fastgat::cpu::sampling
