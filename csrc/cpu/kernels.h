// The boundary between the code that shares out work, built once, and the SIMD code, built per instruction
// set.
#pragma once

#include <algorithm>

#include "common/gather.h"
#include "common/problem.h"
#include "cpu/dense.h"

namespace fastgat::cpu {

FASTGAT_INLINE int64_t divide_up(int64_t n, int64_t by) { return (n + by - 1) / by; }
FASTGAT_INLINE int64_t round_up(int64_t n, int64_t multiple) { return divide_up(n, multiple) * multiple; }

// Longer chunks need fewer merges; shorter ones keep a tile's scratch in the second-level cache.
constexpr int kChunkEdges = 1024;
constexpr int64_t kMaxTileEdges = 2 * kChunkEdges;
// Rows share a tile up to these limits, which keep its scratch in the first-level cache. GAT's fast path,
// simd/additive, takes longer tiles of narrow rows, because it spends more on starting a tile.
constexpr int64_t kTileEdges = 128, kAdditiveTileEdges = 512, kTileRows = 64;
// Some kernels sum a row in runs of this many edges. Shorter runs round less, and longer ones cost less.
constexpr int64_t kRunEdges = 64, kMaxRuns = kTileRows + kMaxTileEdges / kRunEdges;

// A neighbour's row is prefetched about this many bytes before it is needed, but at most this many edges.
constexpr int64_t kPrefetchBytes = 4096, kMaxPrefetchEdges = 16;
// Edge terms are too large for the caches, so they are prefetched this many edges ahead.
constexpr int64_t kTermPrefetchEdges = 64;

// A tile is either a few whole rows or one chunk of a hub. Kernels go over it once or a few times, and
// pass numbers per edge from one loop to the next through the first-level cache.
struct Tile {
  int64_t sample, first_row, rows;
  const int32_t* ptr;              // rows + 1 slots
  const int32_t *neighbor, *edge;  // of the tile's first edge onwards
  int64_t edges_left;              // in the whole graph from there, which bounds prefetching
  void* partial;                   // where a chunk leaves its sums; null for whole rows

  FASTGAT_INLINE int64_t begin(int64_t r) const { return ptr[r] - ptr[0]; }
  FASTGAT_INLINE int64_t end(int64_t r) const { return begin(r + 1); }
  FASTGAT_INLINE Tile only_row(int64_t r) const {
    const int64_t skipped = begin(r);
    return {sample,         first_row + r,        1,      ptr + r, neighbor + skipped,
            edge + skipped, edges_left - skipped, partial};
  }
  // `neighbor`, moved on by `distance` edges or as far as the graph goes.
  FASTGAT_INLINE const int32_t* upcoming(int64_t distance) const {
    const int64_t room = edges_left - begin(rows);
    return neighbor + (distance < room ? distance : room);
  }
  FASTGAT_INLINE const int32_t* upcoming_ids(int64_t distance) const {
    return edge + (upcoming(distance) - neighbor);
  }
  FASTGAT_INLINE const int32_t* upcoming_rows(int64_t row_bytes) const {
    return upcoming(std::clamp<int64_t>(kPrefetchBytes / row_bytes, 2, kMaxPrefetchEdges));
  }
};

// A hub's partial results, `stride` sums apart.
struct Hub {
  int64_t sample, row, chunks;
  void* partials;
  int64_t stride;
};

// Where each part lies in a chunk's partial results, counted in numbers of the sum type (float, or double
// for float64). Parts of different passes overlap.
struct PartialLayout {
  // These have a number for each head, padded to `Job::pitch`.
  int64_t max, sum;     // forward: the chunk's softmax
  int64_t sloped_sum;   // the fast path's forward: the part of `sum` above the activation's bend
  int64_t target_sums;  // the pass over targets: the kTargetFields fields of `TargetSums`, one after another
  int64_t d_score;      // the pass over sources: the gradient of a score without channels
  int64_t doubt;        // the same pass of the fast path: see cpu/doubts.h

  int64_t value;     // H * D: the output, or the gradient of value
  int64_t features;  // H * C: the gradient of src or dst. The fast path keeps its second H * D sums here
  int64_t attr;      // H * F: `Projected::sums`, or `Projected::d_query`
  int64_t size;
};

// The fast path copies up to this many numbers of each neighbour and head next to each other.
constexpr int kNeighborFields = 4;

// One thread's memory, in the sum type.
struct Scratch {
  // A vector of heads for each edge of a tile.
  void* weights;  // the scores, which become the softmax weights, and in backward the scores' gradients
  void* slopes;   // the activation's slopes. The fast path keeps them times the weights
  void* g;        // the gradients of the softmax weights
  void *dropout_words, *neighbor_fields[kNeighborFields];  // the fast path only
  void *terms[3], *term_factors[3];  // the fast path with edge terms: see simd/additive/terms.h

  // A vector of heads for each row of a tile, or for each run.
  void *shifts, *inverse_sums;
  void *scales, *centres, *offsets;  // the fast path only

  // A row of features, with heads padded to whole vectors. The fast path has one for each run of a tile.
  void* sums;
  void* sloped_sums;  // the fast path only
  void* tile_d_att;   // the tile's share of att's gradient

  // For each edge of a tile, a vector of heads' channels twice, and its features: see
  // simd/sparse/edge_terms.h.
  void *edge_terms, *d_edge_terms, *edge_attr;

  void* d_att;   // the running task's share of att's gradient, H * C, and then of edge_key's, F * H * C
  float* peaks;  // this thread's part of `Doubts`, [batch, 2, pitch]
};

// The numbers that backward records for each target and head.
constexpr int64_t kTargetFields = 5;

// GATv2's edge_key in the sum type, as [F, H * C] and as [H * C, F].
struct EdgeKey {
  void *by_feature, *by_channel;
  int64_t features;
  bool has_gradient;
};

// Everything that the tiles of one call share.
struct Job {
  Problem problem;
  Gradients grads;  // backward only
  View result;      // the output or the attention weights
  int64_t pitch;    // heads, rounded up to whole vectors
  PartialLayout partial;
  void* targets;  // backward's record of each target, [batch, num_dst, kTargetFields, pitch]
  View dots;      // <d_out, value> of each edge and head, if backward keeps them
  View kept;      // [batch, edges, 2, H]: see simd/sparse/kept_edges.h, if backward keeps them
  bool streams;   // whether rows of features are written past the caches
  View doubts;    // [batch, num_src, H], in the fast path's backward: see cpu/doubts.h
  EdgeKey key;
};

using TileKernel = void (*)(const Job&, const Tile&, const Scratch&);
using HubKernel = void (*)(const Job&, const Hub&);

struct Pass {
  TileKernel tile;
  HubKernel merge;
};

struct AttentionKernels {
  Pass forward, dots, deltas, edges, sources, kept_sources;
  Pass exact_deltas, exact_sources;  // the fast path's second try at the scores' gradients
};

// Which values of an adjacency are edges, as tests on its elements read as signed integers.
struct EdgeTest {
  bool positive;      // 0 < x <= largest; otherwise x & magnitude != 0
  int64_t magnitude;  // leaves out a float's sign
  int64_t largest;    // leaves out NaN
};

// c = a b + bias, or with `adds` c += that, for each block and head. The columns of c are adjacent.
struct Products {
  struct Matrices {
    void* data;
    int64_t strides[4];  // of blocks, heads, rows and columns, in elements
  } a, b, c;
  int64_t heads, inner, columns;
  bool is_double, adds;
  const void* bias = nullptr;  // one row, or null
};

// For each row, `scale_rows` sets c = a[0] * b, and `dot_rows` sets c[0] = <a, b>. With `adds` they add to c.
// Only the strides of rows are read: columns are adjacent.
struct RowPass {
  Products::Matrices a, b, c;
  int64_t rows, columns;
  bool is_double, adds;
};

// Contiguous tensors, all of float32 or all of float64.
struct NodeScores {
  const void *value, *att_src, *att_dst;  // [rows, H, D], and [H, D] twice
  void *scores, *d_value;                 // [2, rows, H], and in backward [rows, H, D]
  int64_t rows, heads, width;
  bool is_double;
};

struct GatherKernels;
namespace program {
struct Interpreter;
}

struct Kernels {
  int vector_bytes;  // of a vector of heads
  program::Interpreter (*interpreter)(bool is_double);
  AttentionKernels (*general)(const Problem&);
  AttentionKernels (*additive)(const Problem&);
  Pass (*weights)(DType);
  DenseKernels (*dense)(const Problem&, bool is_backward);
  void (*drop_elements)(DType, const void* x, void* out, int64_t begin, int64_t end, const DropoutRule&);
  void (*pack_row)(const void* row, int64_t element_size, int64_t count, const EdgeTest&, uint32_t* bits);
  int64_t (*count_bits)(const uint32_t* bits, int64_t words);
  GatherKernels (*gather)(const Gather&);
  void (*multiply)(const Products&, int64_t block, int64_t first_row, int64_t end_row);
  void (*scale_rows)(const RowPass&), (*dot_rows)(const RowPass&);
  void (*node_scores)(const NodeScores&, int64_t first_row, int64_t end_row, void* d_att);
  void (*elu)(const float* x, const float* d_out, float* result, int64_t count, float alpha);
};

// The lanes of the widest vector in any build.
constexpr int64_t kMaxLanes = 16;

}  // namespace fastgat::cpu
