// The edges of an item, from a graph's sorted lists or straight from the bits of its mask.
#pragma once

#include "cuda/layout.cuh"

namespace fastgat::cuda {

// The `count` edges of one item, from slot `begin` of the lists or from word `begin` of a mask's row on.
// A hub has `parts` in place of edges: that many partial results, from number `begin` on.
struct Span {
  int row = -1, begin = 0, count = 0, parts = 0;

  FASTGAT_DEVICE bool is_real() const { return row >= 0; }
};

FASTGAT_DEVICE Span whole_row(const Rows& rows, int64_t row) {
  const int begin = __ldg(rows.ptr + row);
  return {int(row), begin, __ldg(rows.ptr + row + 1) - begin};
}

FASTGAT_DEVICE Span planned(const Rows& rows, int64_t item) {
  const auto entry = Pack<int32_t>::load(rows.plan + 4 * item);
  return {int(entry.words[0]), int(entry.words[1]), int(entry.words[2]), int(entry.words[3])};
}

// One of `parts` equal stretches of a mask's row. It may hold no edge.
FASTGAT_DEVICE Span stretch_of(const Mask& mask, int64_t sample, int row, int part, int parts) {
  const int begin = mask.row_words() * part / parts, end = mask.row_words() * (part + 1) / parts;
  if (!mask.words) return {row, begin, int((part + 1 == parts ? mask.columns : end * 32) - begin * 32)};
  const uint32_t* words = mask.row(sample, row);
  int count = 0;
#pragma unroll 4
  for (int word = begin; word < end; ++word) count += __popc(__ldg(words + word));
  return {row, begin, count};
}

// All threads of the grid share the work. One collects a column's bits from 32 rows, and its neighbours take
// the next columns, so that they load the same words.
FASTGAT_DEVICE void transpose_bits(const Mask& mask, const Transposition& to) {
  const int64_t blocks = to.mask.row_words(), threads = int64_t(gridDim.x) * kBlock;
  const int64_t first = blockIdx.y * threads + int64_t(blockIdx.x) * kBlock + threadIdx.x;
#pragma unroll 1
  for (int64_t i = first; i < to.size; i += gridDim.y * threads) {
    const int64_t column = i % mask.columns, block = i / mask.columns % blocks;
    const int64_t sample = i / mask.columns / blocks;
    const uint32_t* from = mask.row(sample, block * 32) + column / 32;
    uint32_t word = 0;
#pragma unroll 8
    for (int bit = 0; bit < 32; ++bit) {
      if (block * 32 + bit < mask.rows)
        word |= (__ldg(from + bit * mask.row_words()) >> column % 32 & 1) << bit;
    }
    to.words[(sample * mask.columns + column) * blocks + block] = word;
  }
}

// The forms of a graph that a kernel is compiled for. One that takes both asks the job which it has.
enum class Form { kLists, kMask, kBoth };

template <Form kForm>
FASTGAT_DEVICE bool has_mask(const Job& job) {
  return kForm == Form::kBoth ? job.problem.is_dense : kForm == Form::kMask;
}

// What a walk does for an item. It leaves a hub to the walks of its chunks, and to their merge.
template <Form kForm>
FASTGAT_DEVICE Span span_of(const Job& job, const Rows& rows, int64_t sample, int64_t item) {
  if (has_mask<kForm>(job)) {
    const uint32_t parts = job.layout.row_parts, row = uint32_t(item) / parts;
    return stretch_of(job.mask, sample, row, uint32_t(item) - row * parts, parts);
  }
  const Span span = rows.plan ? planned(rows, item) : whole_row(rows, item);
  return span.parts ? Span{} : span;
}

// The row with the i-th most chunks. It has no parts if it is no hub.
FASTGAT_DEVICE Span hub_of(const Job& job, const Rows& rows, int64_t i) {
  const int parts = job.layout.row_parts;
  return job.problem.is_dense ? Span{int(i), int(i * parts), 0, parts} : planned(rows, rows.chunks + i);
}

// Reads the neighbours and the edge ids of one item. Past its last edge both are 0: to load node 0's row is
// cheaper than a branch.
template <Form kWhich>
class Slots {
 public:
  static constexpr Form kForm = kWhich;
  const Span span;

  FASTGAT_DEVICE Slots(const Job& job, const Rows& rows, int64_t sample, const Span& span)
      : span(span),
        is_mask_(has_mask<kForm>(job)),
        neighbors_(rows.neighbor + (is_mask_ ? 0 : span.begin), 1),
        ids_(rows.edge + (is_mask_ ? 0 : span.begin), 1),
        words_(is_mask_ && job.mask.words && span.is_real() ? job.mask.row(sample, span.row) : nullptr),
        word_(span.begin - 1) {}

  // Each call must begin where the last one ended.
  template <int kCount>
  FASTGAT_DEVICE void next_neighbors(int first, int (&into)[kCount]) {
    if (!is_mask_) return read(neighbors_, first, into);
    FASTGAT_UNROLL
    for (int k = 0; k < kCount; ++k) into[k] = k < span.count - first ? next_set_bit() : 0;
  }

  // A mask lists no ids, and leaves `into` as it is.
  template <int kCount>
  FASTGAT_DEVICE void listed_ids(int first, int (&into)[kCount]) const {
    if (!is_mask_) read(ids_, first, into);
  }

 private:
  template <int kCount>
  FASTGAT_DEVICE void read(const Column<int32_t>& slots, int first, int (&into)[kCount]) const {
    const int32_t* from = slots[first];
    FASTGAT_UNROLL
    for (int k = 0; k < kCount; ++k) into[k] = k < span.count - first ? __ldg(from + k) : 0;
  }

  FASTGAT_DEVICE int next_set_bit() {
    while (!unread_) ++word_, unread_ = words_ ? __ldg(words_ + word_) : ~0u;
    const int bit = __ffs(unread_) - 1;
    unread_ &= unread_ - 1;
    return word_ * 32 + bit;
  }

  const bool is_mask_;
  const Column<int32_t> neighbors_, ids_;
  const uint32_t* const words_;
  int word_;
  uint32_t unread_ = 0;  // of the bits of that word
};

}  // namespace fastgat::cuda
