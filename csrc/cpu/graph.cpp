#include "cpu/graph.h"

#include <utility>

#include "cpu/threads.h"

namespace fastgat::cpu {
namespace {

// Below this, waking a second thread costs more than the sort.
constexpr int64_t kParallelEdges = 4096;
// Some milliseconds of sorting, after which a thread looks for Ctrl-C.
constexpr int64_t kEdgesBetweenLooks = 1 << 20;

template <class F>
auto with_ids(const EdgeList& edges, F f) {
  const auto call = [&](auto* src) { return f(src, src + edges.count); };
  if (edges.id_bytes == 8) return call(static_cast<const int64_t*>(edges.ids));
  return call(static_cast<const int32_t*>(edges.ids));
}

int64_t added_loops(const EdgeList& edges) {
  return edges.self_loops ? std::min(edges.num_src, edges.num_dst) : 0;
}

// Calls f(own end, other end, position in the input or -1) on the graph's edges in order, unless interrupted.
template <class Id, class F>
void for_each_edge(const EdgeList& edges, const Id* own, const Id* other, F f) {
  const bool drop_loops = edges.self_loops;
  for (int64_t first = 0; first < edges.count; first += kEdgesBetweenLooks) {
    if (is_interrupted()) return;
    for (int64_t e = first, end = std::min(edges.count, first + kEdgesBetweenLooks); e < end; ++e) {
      if (!drop_loops || own[e] != other[e]) f(own[e], other[e], e);
    }
  }
  for (int64_t node = 0, count = added_loops(edges); node < count; ++node) f(node, node, -1);
}

// A stable counting sort. ptr[i + 1] is row i's cursor, which ends at the start of row i + 1.
template <class Id>
void sort_by(const EdgeList& edges, const Id* own, const Id* other, int64_t nodes, SortedEdges to,
             int32_t* origin) {
  std::fill_n(to.ptr, nodes + 1, 0);
  int32_t* cursor = to.ptr + 1;
  for_each_edge(edges, own, other, [&](int64_t node, int64_t, int64_t) { ++cursor[node]; });
  int32_t position = 0;
  for (int64_t node = 0; node < nodes; ++node) position += std::exchange(cursor[node], position);
  position = 0;
  for_each_edge(edges, own, other, [&](int64_t node, int64_t neighbor, int64_t given) {
    const int32_t slot = cursor[node]++;
    to.neighbor[slot] = int32_t(neighbor);
    if (origin) origin[position] = int32_t(given);
    to.edge[slot] = position++;
  });
}

}  // namespace

int64_t count_edges(const EdgeList& edges) {
  return with_ids(edges, [&](auto* src, auto* dst) -> int64_t {
    int64_t loops = 0, signs = 0;  // any negative term is an id out of range
    for (int64_t e = 0; e < edges.count; ++e) {
      const uint64_t room = (uint64_t(edges.num_src - 1) - src[e]) | (uint64_t(edges.num_dst - 1) - dst[e]);
      signs |= int64_t(room) | src[e] | dst[e];
      loops += src[e] == dst[e];
    }
    return signs < 0 ? -1 : edges.count - (edges.self_loops ? loops : 0) + added_loops(edges);
  });
}

bool sort_edges(const EdgeList& edges, SortedEdges by_dst, SortedEdges by_src, int32_t* origin, int threads) {
  with_ids(edges, [&](auto* src, auto* dst) {
    parallel_for(by_src.ptr ? 2 : 1, edges.count < kParallelEdges ? 1 : threads, [&](int64_t side, int) {
      if (side == 0) return sort_by(edges, dst, src, edges.num_dst, by_dst, origin);
      sort_by(edges, src, dst, edges.num_src, by_src, nullptr);
    });
  });
  const int32_t* end = by_dst.ptr + edges.num_dst + 1;
  return std::adjacent_find<const int32_t*>(by_dst.ptr, end) != end;
}

void list_bits(const uint32_t* bits, int64_t rows, int64_t words, int32_t* src, int32_t* dst) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t w = 0; w < words; ++w) {
      for (uint32_t word = bits[row * words + w]; word; word &= word - 1) {
        *src++ = int32_t(32 * w + __builtin_ctz(word));
        *dst++ = int32_t(row);
      }
    }
  }
}

}  // namespace fastgat::cpu
