// The kernels of graph.h. Each thread takes one edge or one node at a time.
#include "cuda/graph.h"
#include "cuda/launch.cuh"

namespace fastgat::cuda {
namespace {

template <class F>
FASTGAT_DEVICE void for_each(int64_t count, F f) {
  for (int64_t i = first_index(); i < count; i += index_step()) f(i);
}

FASTGAT_DEVICE int64_t id_at(const EdgeSort& work, int64_t i) {
  return work.has_long_ids ? static_cast<const int64_t*>(work.ids)[i]
                           : static_cast<const int32_t*>(work.ids)[i];
}

// How many of the side's edges belong to nodes before `node`.
FASTGAT_DEVICE int edges_before(const EdgeSort& work, int side, int64_t node) {
  const int32_t* keys = work.sorted_keys + side * work.total;
  const int64_t key = work.first_key(side) + node;
  int low = 0, high = int(work.total);
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (keys[middle] < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// `count_parts` in fastgat/graph/plan.py.
FASTGAT_DEVICE int count_parts(const EdgeSort& work, int degree, int num_edges) {
  const int by_length = degree / (int(work.chunk_length) * (num_edges >= work.many_edges ? 2 : 1));
  const int by_root = int(sqrtf(float(degree))), parts = by_length < by_root ? by_length : by_root;
  return parts > 1 ? parts : 0;
}

FASTGAT_DEVICE void store_entry(int32_t* plan, int64_t index, int row, int begin, int count, int parts) {
  __stwb(reinterpret_cast<uint4*>(plan) + index, make_uint4(row, begin, count, parts));
}

}  // namespace

__global__ void __launch_bounds__(kBlock) keys_of_edges(const EdgeSort work) {
  for_each(work.total, [&](int64_t edge) {
    const bool is_given = edge < work.given;
    const int64_t src = is_given ? id_at(work, edge) : edge - work.given;
    const int64_t dst = is_given ? id_at(work, work.given + edge) : src;
    const bool is_bad = src < 0 || src >= work.num_src || dst < 0 || dst >= work.num_dst;
    const bool is_kept = !is_bad && !(work.kept && is_given && src == dst);
    if (is_bad) work.counts[kHasBadId] = 1;
    if (work.kept) work.kept[edge] = is_kept;
    work.keys[edge] = int32_t(work.first_key(0) + (is_kept ? dst : work.num_dst));
    work.keys[work.total + edge] = int32_t(is_kept ? src : work.num_src);
  });
}

__global__ void __launch_bounds__(kBlock) rows_of_side(const EdgeSort work, const SortedSide rows) {
  const int side = rows.side, num_edges = work.kept ? work.kept[work.total - 1] : int(work.total);
  const int64_t first = side * work.total, nodes = work.nodes(side);
  for_each(num_edges, [&](int64_t slot) {
    const int64_t listed = work.order[first + slot] - first;
    const int edge = work.kept ? work.kept[listed] - 1 : int(listed);
    rows.neighbor[slot] = int32_t(work.keys[work.total - first + listed] - work.first_key(1 - side));
    rows.edge[slot] = edge;
    if (work.kept && !side) work.origin[edge] = listed < work.given ? int32_t(listed) : -1;
  });
  for_each(nodes + 1, [&](int64_t node) {
    const int begin = rows.ptr[node] = edges_before(work, side, node);
    if (node == nodes) {
      work.counts[kNumEdges] = num_edges;
      return;
    }
    const int degree = edges_before(work, side, node + 1) - begin,
              parts = count_parts(work, degree, num_edges);
    work.degree_keys[work.first_node(side) + node] = (side ? INT32_MAX : -1) - degree;
    work.parts[work.first_node(side) + node] = parts;
    if (!degree && !side) work.counts[kHasEmptyRow] = 1;
    if (parts) atomicAdd(work.counts + kChunksOfTargets + side, parts);
  });
}

__global__ void __launch_bounds__(kBlock) plan_of_side(const EdgeSort work, const SortedSide rows) {
  const int side = rows.side, chunks = work.counts[kChunksOfTargets + side];
  const int earlier_chunks = side ? work.counts[kChunksOfTargets] : 0;
  const int64_t first = work.first_node(side);
  for_each(work.nodes(side), [&](int64_t rank) {
    const int row = int(work.row_order[first + rank] - first), parts = work.parts[first + row];
    const int begin = rows.ptr[row], degree = rows.ptr[row + 1] - begin;
    if (!parts) return store_entry(rows.plan, chunks + rank, row, begin, degree, 0);
    const int first_part = work.parts_end[first + rank] - earlier_chunks - parts;
    store_entry(rows.plan, chunks + rank, row, first_part, 0, parts);
    for (int64_t part = 0, low = 0; part < parts; ++part) {
      const int64_t high = (part + 1) * degree / parts;
      store_entry(rows.plan, first_part + part, row, int(begin + low), int(high - low), 0);
      low = high;
    }
  });
}

void make_keys(Context& context, const EdgeSort& work) {
  launch(context, flat_grid(context, work.total), keys_of_edges, work);
}

void fill_rows(Context& context, const EdgeSort& work, const SortedSide& rows) {
  launch(context, flat_grid(context, std::max(work.total, work.nodes(rows.side) + 1)), rows_of_side, work,
         rows);
}

void fill_plan(Context& context, const EdgeSort& work, const SortedSide& rows) {
  launch(context, flat_grid(context, work.nodes(rows.side)), plan_of_side, work, rows);
}

}  // namespace fastgat::cuda
