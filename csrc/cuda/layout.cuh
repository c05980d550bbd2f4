// Which thread does what. A hub is a row so long that it is cut into chunks, and an item is an ordinary row
// or one such chunk. Each head of an item has a group of 1 to 32 neighbouring threads, and each thread one
// pack (16 bytes) of that head's columns. A warp therefore reads contiguous memory, and holds several heads
// or rows when they are narrow. A head of more than 32 packs is cut into tiles, with a group for each.
#pragma once

#include "common/gather.h"
#include "common/scores/scores.h"
#include "cuda/kernels.h"
#include "cuda/memory.cuh"

namespace fastgat::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;
// options.cmake sets these three. A block keeps its place on the chip until its longest row is done, which
// favours small blocks, and a multiprocessor holds only so many blocks, which favours large ones.
constexpr int kBlock = FASTGAT_CUDA_BLOCK;
// Edges whose loads a thread starts together. More hide more latency, until their registers cost threads.
constexpr int kInFlight = FASTGAT_CUDA_IN_FLIGHT;
// The most registers for a thread of attention's passes, or 0. Fewer leave room for more threads, but spill.
constexpr int kRegisters = FASTGAT_CUDA_REGISTERS;
static_assert(kBlock % kWarp == 0 && kBlock > 0 && kBlock <= 1024, "FASTGAT_CUDA_BLOCK is 1 to 32 warps");
static_assert(kInFlight == 2 || kInFlight == 4 || kInFlight == 8, "FASTGAT_CUDA_IN_FLIGHT is 2, 4 or 8");
static_assert(kRegisters == 0 || (kRegisters >= 32 && kRegisters <= 255),
              "FASTGAT_CUDA_REGISTERS is 0 or 32 to 255");
static_assert(FASTGAT_CUDA_CHUNK > 0, "FASTGAT_CUDA_CHUNK is at least 1");

struct Layout {
  int64_t items;     // per sample
  uint32_t workers;  // items in progress at once: worker w takes w, w + workers, ...
  uint32_t tiles;    // per head
  uint32_t groups;   // per item
  int log_group;     // of the threads in a group
  int row_parts;     // of a mask: every row is cut into this many chunks, or with 1 is left whole

  FASTGAT_INLINE int64_t threads_per_item() const { return int64_t(groups) << log_group; }
};

// The problem's constants in the type of sums. A kernel would convert its doubles again for every edge.
template <class S>
struct Constants {
  ScoreConstants<S> score;
  S dropout_scale;
};

// What the walk over sources writes down for the kernels of edge_features.cu, by [batch, edge ids, ...].
struct EdgeNotes {
  void* d_scores;    // [heads] in the sum type. It is null if no gradient needs notes.
  void* weights;     // for the dot product: [heads], after dropout and edge_weight
  int32_t* targets;  // for the dot product: the edge's target
  uint8_t* signs;    // for GATv2: [heads, packs], with a bit for each channel of a pack in which z > 0
  int log_pack;      // of the channels in a pack
};

// A mask with a row for each source, whose `size` words are yet to be written.
struct Transposition {
  Mask mask;
  uint32_t* words;
  int64_t size;
};

// The one argument of a kernel. For `aggregate`, `problem` has only sizes and rows.
struct Job : Attention {
  Gradients grads;
  Gather gather;
  View result, winner;
  Layout layout;
  Constants<float> floats;
  Constants<double> doubles;
  bool head_exceeds_warp;  // whether value, src or a projected edge_attr has more than 32 packs in a head
  void* partials;          // [batch, chunks, words of a state, threads of an item]
  void* targets;           // [batch, num_dst, heads] of Target
  void* att_shares;        // [gridDim.y, workers, heads, channels]: partial sums of d_att
  EdgeNotes notes;
  Transposition transposition;  // for the walk over targets to do

  // F, the columns of edge_attr.
  FASTGAT_INLINE int64_t features() const { return problem.projected.features + key.features; }
  FASTGAT_INLINE int64_t edge_ids() const {
    return problem.is_dense ? mask.rows * mask.columns : problem.num_edges;
  }
  FASTGAT_DEVICE const Constants<float>& constants(float) const { return floats; }
  FASTGAT_DEVICE const Constants<double>& constants(double) const { return doubles; }
};

// Host functions that the passes share.

// masks.cu: scratch for the mask with a row for each source, and that mask itself.
Transposition take_transposition(Context& context, const Mask& mask, int64_t batch);
Mask transposed(Context& context, const Mask& mask, int64_t batch);
// edge_features.cu: scratch for the notes that the wanted gradients need, and then those gradients.
EdgeNotes take_notes(Context& context, const Job& job);
void feature_gradients(Context& context, const Job& job);
// sources.cu: total [size] = the sum of shares [count, size], in a fixed order. It overwrites the shares.
template <class S>
void add_shares(const Context& context, S* shares, int64_t count, int64_t size, S* total);

// All that a source needs to know of a target and head, in one load. Only a score without channels uses kDst.
template <class S>
using Target = Vector<S, 4>;
enum TargetField { kDst, kShift, kInverseSum, kDelta };

// A thread's place in the tensors: its sample, its head, and the first column of its pack.
template <class T>
struct Place {
  using S = Sum<T>;
  uint32_t worker, index;  // index: among the threads of an item
  int head, column;
  int64_t sample = 0;

  FASTGAT_DEVICE explicit Place(const Layout& layout) {
    const uint32_t thread = blockIdx.x * kBlock + threadIdx.x, group = thread >> layout.log_group;
    const uint32_t member = thread - (group << layout.log_group);
    worker = group / layout.groups;
    const uint32_t own = group - worker * layout.groups;
    index = (own << layout.log_group) + member;
    head = layout.tiles == 1 ? own : own / layout.tiles;
    column = ((own - head * layout.tiles) * kWarp + member) * kPackSize<T>;
  }

  // One thread of each head writes the results that are a single number for the head.
  FASTGAT_DEVICE bool is_leader() const { return column == 0; }

  FASTGAT_DEVICE S* scalar(const View& view, int64_t row) const {
    return view.row<S>(sample, 0) + head * view.head_stride + row * view.row_stride;
  }
  FASTGAT_DEVICE S* stat(const View& stats, int64_t row, int which) const {
    return stats.row<S>(sample, row) + which * stats.head_stride + head;
  }
  FASTGAT_DEVICE S* sums(const Problem& p, int64_t row, int which) const {
    return p.sums.row<S>(sample, row) + which * p.sums.head_stride + (head * p.width + column);
  }
  FASTGAT_DEVICE S* target(const Job& job, int64_t row) const {
    const Problem& p = job.problem;
    return static_cast<S*>(job.targets) + 4 * (sample * p.by_dst.count * p.heads + head) +
           row * (4 * p.heads);
  }
  FASTGAT_DEVICE T* features(const View& view, int64_t width, int64_t row, int at) const {
    return view.row<T>(sample, 0) + (head * width + at) + row * view.row_stride;
  }

  // This thread's pack in every row. Past the head's last column that is the head's first pack, so that an
  // idle thread loads valid memory and needs no branch.
  FASTGAT_DEVICE Column<T> packs(const View& view, int64_t width) const {
    return {features(view, width, 0, column < int(width) ? column : 0), view.row_stride};
  }

  // Zeros for a thread that is past the head's last column, or has no row to read.
  FASTGAT_DEVICE Pack<T> load(const View& view, int64_t width, int64_t row, bool is_real) const {
    return is_real && column < int(width) ? Pack<T>::load(features(view, width, row, column)) : Pack<T>{};
  }
  FASTGAT_DEVICE void store(const View& view, int64_t width, int64_t row, const Wide<T>& values) const {
    if (column < int(width)) values.store(features(view, width, row, column));
  }
  FASTGAT_DEVICE void store_projected(const Problem& p, const View& view, int64_t row,
                                      const Wide<T>& values) const {
    values.store_part(scalar(view, row), column, p.projected.features);
  }
  FASTGAT_DEVICE Wide<T> att(const Problem& p, int at) const {
    if (at >= int(p.channels)) return {};
    return Wide<T>::load(static_cast<const S*>(p.in.att.data) + head * p.channels + at);
  }
};

// Sums numbers over the threads of a group by a butterfly, which leaves the same bits in all of them.
// `each` calls its argument on every number, so that their shuffles are in flight together.
template <class F>
FASTGAT_DEVICE void sum_over_group(const Layout& layout, F each) {
#pragma unroll 1
  for (int distance = (1 << layout.log_group) >> 1; distance > 0; distance >>= 1) {
    each([&](auto& number) { number += __shfl_xor_sync(kWholeWarp, number, distance); });
  }
}

}  // namespace fastgat::cuda
