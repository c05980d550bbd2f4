// Products of a tile's rows with a shared matrix, and the sums of outer products that are its gradient.
#pragma once

#include <algorithm>

#include "cpu/simd/program/tile.h"

namespace fastgat::cpu::FASTGAT_ISA::engine {

// For kRows rows and kVectors vectors of columns, the sums over k of left(row, k) * right(k)[column].
// With `kIsCut`, only the first `lanes` columns exist. With `kAdds`, the sums are added to the result.
template <int kRows, int kVectors, bool kIsCut, bool kAdds, class S, class Left, class Right, class Out>
FASTGAT_INLINE void block(int64_t depth, int64_t column, int64_t lanes, Left left, Right right, Out out) {
  using V = std::conditional_t<kIsCut, Narrow<S>, Wide<S>>;
  const auto get = [&](const S* from)
                       FASTGAT_LAMBDA { return kIsCut ? load_first<V>(from, lanes) : load<V>(from); };
  V sums[kRows][kVectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
    const S* row = right(k) + column;
    V own[kVectors];
    unroll<kVectors>([&](auto v) FASTGAT_LAMBDA { own[v] = get(row + v * kLanes<V>); });
    unroll<kRows>([&](auto r) FASTGAT_LAMBDA {
      const V factor = splat<V>(left(r, k));
      unroll<kVectors>([&](auto v) FASTGAT_LAMBDA { sums[r][v] = fma(factor, own[v], sums[r][v]); });
    });
  }
  unroll<kRows>([&](auto r) FASTGAT_LAMBDA {
    unroll<kVectors>([&](auto v) FASTGAT_LAMBDA {
      S* to = out(r) + column + v * kLanes<V>;
      const V sum = kAdds ? get(to) + sums[r][v] : sums[r][v];
      kIsCut&& lanes < kLanes<V> ? store_first(to, sum, lanes) : store(to, sum);
    });
  });
}

template <int kRows, bool kAdds, class S, class Left, class Right, class Out>
FASTGAT_INLINE void blocks(int64_t depth, int64_t columns, Left left, Right right, Out out) {
  constexpr int64_t kStep = kLanes<Wide<S>>, kCut = kLanes<Narrow<S>>;
  int64_t c = 0;
  for (; c + 2 * kStep <= columns; c += 2 * kStep)
    block<kRows, 2, false, kAdds, S>(depth, c, 0, left, right, out);
  for (; c < columns; c += kCut) {
    block<kRows, 1, true, kAdds, S>(depth, c, std::min(kCut, columns - c), left, right, out);
  }
}

constexpr int kBlockRows = 4;

// [repeats, groups, depth] times the shared [groups, depth, columns]. A tile is a whole number of blocks, so
// the last block repeats the last row into spare room.
template <class S>
__attribute__((noinline)) void product(const Step<S>& step, const S* matrix) {
  const int64_t groups = step.is.sizes[1], depth = step.is.sizes[2], columns = step.is.sizes[3];
  const int64_t parts = step.is.sizes[0] * groups, width = step.is.width;
  for (int64_t part = 0; part < parts; ++part) {
    const S* own = matrix + part % groups * depth * columns;
    for (int64_t first = 0; first < step.count; first += kBlockRows) {
      const S* x[kBlockRows];
      for (int r = 0; r < kBlockRows; ++r) step.ahead.fetch();
      for (int r = 0; r < kBlockRows; ++r)
        x[r] = step.rows(0)[std::min(first + r, step.count - 1)] + part * depth;
      S* out = step.out + first * width + part * columns;
      blocks<kBlockRows, false, S>(
          depth, columns, [&](int r, int64_t k) FASTGAT_LAMBDA { return x[r][k]; },
          [&](int64_t k) FASTGAT_LAMBDA { return own + k * columns; },
          [&](int r) FASTGAT_LAMBDA { return out + r * width; });
    }
  }
}

// Adds [repeats, groups, depth] times [repeats, groups, columns] of every row to sums [groups, depth,
// columns].
template <class S>
__attribute__((noinline)) void outer(const Step<S>& step, S* sums) {
  const int64_t groups = step.is.sizes[1], depth = step.is.sizes[2], columns = step.is.sizes[3];
  const int64_t parts = step.is.sizes[0] * groups, count = step.count;
  S *const *xs = step.rows(0), *const *ys = step.rows(1);
  for (int64_t part = 0; part < parts; ++part) {
    const auto add = [&](auto rows, int64_t first) FASTGAT_LAMBDA {
      const int64_t x_at = part * depth + first, y_at = part * columns;
      S* out = sums + (part % groups * depth + first) * columns;
      blocks<decltype(rows)::value, true, S>(
          count, columns, [&](int r, int64_t k) FASTGAT_LAMBDA { return xs[k][x_at + r]; },
          [&](int64_t k) FASTGAT_LAMBDA { return ys[k] + y_at; },
          [&](int r) FASTGAT_LAMBDA { return out + r * columns; });
    };
    int64_t first = 0;
    for (; first + kBlockRows <= depth; first += kBlockRows)
      add(std::integral_constant<int, kBlockRows>{}, first);
    for (; first < depth; ++first) add(std::integral_constant<int, 1>{}, first);
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA::engine
