// What the passes keep for each row, and where.
#pragma once

#include "common/softmax.h"
#include "cpu/simd/additive/steps.h"
#include "cpu/simd/sparse/heads.h"

namespace fastgat::cpu::FASTGAT_ISA::additive {

// Rows from a tile's first on, and columns from the first of its heads.
template <class T>
struct Strided {
  T* data;
  int64_t stride;
  bool streams;  // whether stores go past the caches, and so want no prefetch

  FASTGAT_INLINE explicit operator bool() const { return data != nullptr; }
  FASTGAT_INLINE T* operator[](int64_t r) const { return data + r * stride; }
  // Prefetches a row a little after r. `head_dots` jumps between heads, which hides from the processor that
  // the rows come in order.
  FASTGAT_INLINE void prefetch_after(int64_t r, int64_t columns) const {
    if (columns < 16) return;
    for (int64_t column = 0; column < columns; column += 64 / sizeof(T))
      __builtin_prefetch((*this)[r + 3] + column);
  }
};

template <class T>
FASTGAT_INLINE Strided<T> rows_of(const View& view, int64_t sample, int64_t row, int64_t column,
                                  bool streams = false) {
  return {view ? view.row<T>(sample, row) + column : nullptr, view.row_stride, streams};
}

// The shift and the sums of a target's weights.
struct RowSums {
  N shift;            // -inf without a finite score
  N sum, sloped_sum;  // of all weights, and of those with z > 0
};

// What a target's sums of features need: result = scale * sum, and centred = scale * (sloped_sum - centre *
// sum).
struct RowFactors {
  N scale, centre;
};

// What the pass over targets leaves for backward. Only a chunk's sums lack the division by the softmax's.
struct Found {
  Strided<float> shift, inverse_sum;
  Strided<float> raw, centred;  // the sums in delta and in d_score_dst

  // The places in the call's saved tensors, each of which may be absent.
  static FASTGAT_INLINE Found saved(const Job& job, int64_t sample, int64_t row, int64_t head) {
    const View &stats = job.problem.stats, &sums = job.problem.sums;
    const int64_t column = head * job.problem.width;
    return {rows_of<float>(stats, sample, row, head),
            rows_of<float>(stats, sample, row, stats.head_stride + head),
            rows_of<float>(sums, sample, row, column, job.streams),
            rows_of<float>(sums, sample, row, sums.head_stride + column, job.streams)};
  }
  static FASTGAT_INLINE Found in_partial(const Job& job, void* partial, int64_t head) {
    float* at = static_cast<float*>(partial);
    const int64_t column = head * job.problem.width;
    return {{at + job.partial.max + head},
            {at + job.partial.sum + head},
            {at + job.partial.value + column},
            {at + job.partial.features + column}};
  }
  static FASTGAT_INLINE Found in_scratch(const Scratch& scratch, int64_t columns) {
    const auto rows = [](void* array, int64_t stride) {
      return Strided<float>{static_cast<float*>(array), stride};
    };
    return {rows(scratch.shifts, kLanes<N>), rows(scratch.inverse_sums, kLanes<N>),
            rows(scratch.sums, columns), rows(scratch.sloped_sums, columns)};
  }

  // Notes the softmax of row r, if that is wanted.
  template <int kPitch>
  FASTGAT_INLINE RowFactors note(const Heads<float, kPitch>& heads, int64_t r, RowSums row) const {
    const Softmax<N> softmax{row.shift, row.sum};
    const N scale = softmax.inverse_sum();
    if (shift) {
      heads.set({shift.data, shift.stride}, r, softmax.shift());
      heads.set({inverse_sum.data, inverse_sum.stride}, r, scale);
    }
    // A row on one side of the activation's bend gets exactly 0 or 1, so that its centred sums are 0.
    return {scale, row.sloped_sum == row.sum ? splat<N>(1) : row.sloped_sum * scale};
  }
};

// A source's score gradient, gathered from its runs, and its doubt as cpu/doubts.h has it.
struct SourceScore {
  N gradient, doubt;

  FASTGAT_INLINE void add_run(N dot, N offset) {
    gradient += dot - offset, doubt = larger(magnitude(offset), doubt);
  }
};

// All that a source needs of a target.
enum Field { kScore, kShift, kInverseSum, kDelta, kFields };
static_assert(kFields <= kNeighborFields && kFields <= kTargetFields);

// The records of one sample and vector of heads: `kFields * pitch` numbers for each target.
FASTGAT_INLINE float* records_of(const Job& job, int64_t sample, int64_t first_head) {
  return static_cast<float*>(job.targets) +
         (sample * job.pitch + first_head) * job.problem.by_dst.count * kFields;
}

}  // namespace fastgat::cpu::FASTGAT_ISA::additive
