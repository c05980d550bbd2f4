// Building a graph's sorted arrays.
#pragma once

#include <cstdint>

namespace fastgat::cpu {

// Contiguous ids [2, count] of 4 or 8 bytes, sources first.
struct EdgeList {
  const void* ids;
  int64_t id_bytes, count, num_src, num_dst;
  bool self_loops;  // drop the loops, then append min(num_src, num_dst)
};

struct SortedEdges {
  int32_t *ptr, *neighbor, *edge;
};

// The number of edges that the graph will have, or -1 if an id is out of range.
int64_t count_edges(const EdgeList& edges);

// Fills `by_dst` and, unless they are null, `by_src` and each edge's origin. Returns whether some target has
// no edge.
bool sort_edges(const EdgeList& edges, SortedEdges by_dst, SortedEdges by_src, int32_t* origin, int threads);

// Lists the set bits of a matrix [rows, words] row by row.
void list_bits(const uint32_t* bits, int64_t rows, int64_t words, int32_t* src, int32_t* dst);

}  // namespace fastgat::cpu
