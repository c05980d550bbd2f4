// Sorting an edge list. fastgat/backends/edge_sort.py explains the keys, and runs the sorts between these
// kernels.
#pragma once

#include "cuda/kernels.h"

namespace fastgat::cuda {

enum SortCount { kHasBadId, kHasEmptyRow, kNumEdges, kChunksOfTargets, kChunksOfSources };

// `EdgeSort` in that file.
struct EdgeSort {
  int64_t num_src, num_dst, given, total, chunk_length, many_edges;
  const void* ids;
  bool has_long_ids;
  int32_t *keys, *kept, *counts;
  const int32_t* sorted_keys;
  const int64_t* order;
  int32_t *origin, *degree_keys, *parts;
  const int64_t* row_order;
  const int32_t* parts_end;

  FASTGAT_INLINE int64_t nodes(int side) const { return side ? num_src : num_dst; }
  FASTGAT_INLINE int64_t first_key(int side) const { return side ? 0 : -num_dst - 1; }
  FASTGAT_INLINE int64_t first_node(int side) const { return side ? num_dst : 0; }
};

// The arrays of one side: by target (0) or by source (1).
struct SortedSide {
  int32_t *ptr, *neighbor, *edge, *plan;
  int side;
};

void make_keys(Context& context, const EdgeSort& work);
void fill_rows(Context& context, const EdgeSort& work, const SortedSide& rows);
void fill_plan(Context& context, const EdgeSort& work, const SortedSide& rows);

}  // namespace fastgat::cuda
