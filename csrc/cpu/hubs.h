// Long rows are cut into chunks, whose partial results are merged in order. The cuts depend on the graph
// alone, so results do not depend on which thread computes which chunk.
#pragma once

#include "common/problem.h"

namespace fastgat {

// A row of at least 2 * kSize edges is a hub. Its chunks have kSize edges; the last takes the remainder too.
// Chunk c then covers the slot (first_probe + c) * kSize, so probing every kSize-th slot finds each chunk
// exactly once, with no list of hubs.
template <int kSize>
struct Chunks {
  int64_t begin, end;  // the row's slots

  FASTGAT_INLINE bool is_hub() const { return end - begin >= 2 * kSize; }
  FASTGAT_INLINE int64_t count() const { return (end - begin) / kSize; }
  FASTGAT_INLINE int64_t first_probe() const { return (begin + kSize - 1) / kSize; }
  FASTGAT_INLINE int64_t chunk_begin(int64_t c) const { return begin + c * kSize; }
  FASTGAT_INLINE int64_t chunk_end(int64_t c) const { return c + 1 == count() ? end : chunk_begin(c + 1); }
};

// The first i in [0, count) for which is_past(i) holds, or count.
template <class F>
FASTGAT_INLINE int64_t first_where(int64_t count, F is_past) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = (low + count) / 2;
    if (is_past(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

FASTGAT_INLINE int64_t row_of_slot(const Rows& rows, int64_t slot) {
  return first_where(rows.count, [&](int64_t i) { return rows.ptr[i + 1] > slot; });
}

}  // namespace fastgat
