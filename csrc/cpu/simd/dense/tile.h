// A tile of a dense graph: two vectors of targets, one in each lane, against the sources that any of them
// attends to. Those are its columns. The softmax then never crosses lanes, and empty columns cost nothing.
#pragma once

#include <algorithm>

#include "cpu/interrupt.h"
#include "cpu/kernels.h"
#include "cpu/simd/vec/memory.h"

namespace fastgat::cpu::FASTGAT_ISA {

// Columns are padded to a multiple of kColumnGroup with spare sources, which are zero and have no edges.
// They are worked through in blocks, whose numbers stay in the first-level cache from step to step.
constexpr int64_t kColumnGroup = 8, kBlockColumns = 64;

// One number for each target of a tile.
template <class V>
struct Line {
  V half[2];

  FASTGAT_INLINE Element<V>& operator[](int64_t r) { return reinterpret_cast<Element<V>*>(half)[r]; }
  FASTGAT_INLINE Element<V> operator[](int64_t r) const {
    return reinterpret_cast<const Element<V>*>(half)[r];
  }
};

template <class F>
FASTGAT_INLINE void both_halves(F f) {
  unroll<2>(f);
}

struct Block {
  int64_t first, count;  // among the tile's columns
};

// Hands out aligned pieces of scratch. With a null `base`, it only counts their bytes.
struct Arena {
  char* base;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    const int64_t start = std::exchange(used, used + round_up(count * sizeof(T), 128));
    return base ? reinterpret_cast<T*>(base + start) : nullptr;
  }
};

// Calls f with a value of the storage type, among those that are summed in S.
template <class S, class F>
FASTGAT_INLINE void with_storage(DType dtype, F f) {
  with_dtype(dtype, [&](auto stored) {
    if constexpr (std::is_same_v<Sum<decltype(stored)>, S>) f(stored);
  });
}

// The features of one sample and head, as rows of sums.
template <class S>
struct Matrix {
  using V = Narrow<S>;
  S* data;
  int64_t width, pitch;

  // A pitch of many cache lines, and a power of two, would put a column into few cache sets.
  Matrix(Arena& arena, int64_t rows, int64_t width)
      : width(width), pitch(round_up(width, kLanes<V>) + (width % 128 ? 0 : 16)) {
    data = arena.take<S>(rows * pitch);
  }
  FASTGAT_INLINE S* operator[](int64_t row) const { return data + row * pitch; }
  void clear(int64_t begin, int64_t end) const { std::fill((*this)[begin], (*this)[end], S(0)); }

  // Row r becomes node first + r of `view`, and its padding zeros.
  void read(DType dtype, const View& view, const Slab& slab, int64_t first, int64_t rows) const {
    with_storage<S>(dtype, [&, *this](auto stored) {
      for (int64_t r = 0; r < rows; ++r) {
        const auto* from = view.row<decltype(stored)>(slab.sample, first + r) + slab.head * width;
        int64_t d = 0;
        for (; d + kLanes<V> <= width; d += kLanes<V>) store((*this)[r] + d, load<V>(from + d));
        if (d < width) store((*this)[r] + d, load_first<V>(from + d, width - d));
      }
    });
  }
};

// to[d][r] = from[r][d] for the first `rows` rows, and 0 in the other lanes.
template <class S>
void transpose(const Matrix<S> from, int64_t rows, Line<Wide<S>>* to) {
  if (rows < 2 * kLanes<Wide<S>>) std::fill_n(to, from.width, Line<Wide<S>>{});
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t d = 0; d < from.width; ++d) to[d][r] = from[r][d];
  }
}

// Node first + r of `view` gets the features f(r, first column of a vector).
template <class S, class F>
void write_features(DType dtype, const View& view, int64_t width, const Slab& slab, int64_t first,
                    int64_t rows, F f) {
  constexpr int kStep = kLanes<Narrow<S>>;
  with_storage<S>(dtype, [&](auto stored) {
    for (int64_t r = 0; r < rows; ++r) {
      auto* to = view.row<decltype(stored)>(slab.sample, first + r) + slab.head * width;
      int64_t d = 0;
      for (; d + kStep <= width; d += kStep) store(to + d, f(r, d));
      if (d < width) store_first(to + d, f(r, d), width - d);
    }
  });
}

template <class S>
class DenseTile {
 public:
  using V = Wide<S>;
  using Signed = decltype(V{} < V{});
  using Bits = Vec<std::make_unsigned_t<Element<Signed>>, kLanes<V>>;
  static constexpr int64_t kRows = 2 * kLanes<V>;

  const DenseJob& job;
  const Slab& slab;
  const int64_t sources;    // without the spare ones
  int64_t first_row, rows;  // the targets; lanes past them have no edges
  int64_t real_columns;     // without the spare ones
  uint32_t* const column;   // each column's source, in increasing order

  DenseTile(const DenseJob& job, const Slab& slab, Arena& arena)
      : job(job),
        slab(slab),
        sources(job.problem.by_src.count),
        column(arena.take<uint32_t>(sources + kColumnGroup)),
        words_(arena.take<Line<Bits>>((sources + kColumnGroup + 31) / 32)) {}

  // Calls f on each tile of the slab.
  template <class F>
  FASTGAT_INLINE void for_each(F f) {
    for (first_row = slab.begin; first_row < slab.end; first_row += kRows) {
      if (is_interrupted_at(first_row / kRows, 4)) return;
      rows = std::min(kRows, slab.end - first_row);
      list_columns();
      f();
    }
  }

  template <class F>
  FASTGAT_INLINE void for_blocks(F f) const {
    const int64_t count = round_up(real_columns, kColumnGroup);
    for (int64_t k = 0; k < count; k += kBlockColumns) f(Block{k, std::min(kBlockColumns, count - k)});
  }

  // `on` for the targets that attend to source j, and `off` for the others.
  FASTGAT_INLINE V masked(uint32_t j, int half, V on, V off = V{}) const {
    return Signed(words_[j / 32].half[half] << (8 * sizeof(S) - 1 - j % 32)) < 0 ? on : off;
  }

  // The targets' entry in a tensor [N_dst, H] of sums, and 0 in the other lanes.
  Line<V> read_targets(const View& view, int64_t offset) const {
    Line<V> line{};
    for (int64_t r = 0; r < rows; ++r) line[r] = view.row<S>(slab.sample, first_row + r)[offset];
    return line;
  }
  void write_targets(const View& view, int64_t offset, const Line<V>& line) const {
    for (int64_t r = 0; r < rows; ++r) view.row<S>(slab.sample, first_row + r)[offset] = line[r];
  }

  // A block of a tensor [pairs, H, ...], with 0 off the edges, whatever it holds there.
  template <class T = S>
  void read_pairs(const View& view, int64_t channel, Block block, Line<V>* to) const {
    for_pairs<T>(view, channel, block, [&](const T* at, int64_t k, int64_t r) FASTGAT_LAMBDA {
      if constexpr (std::is_same_v<T, S>) {
        to[k][r] = *at;
      } else {
        to[k][r] = load_first<Narrow<S>>(at, 1)[0];
      }
    });
    for (int64_t k = 0; k < block.count; ++k) {
      both_halves([&](auto h)
                      FASTGAT_LAMBDA { to[k].half[h] = masked(column[block.first + k], h, to[k].half[h]); });
    }
  }
  void add_to_pairs(const View& view, int64_t channel, Block block, const Line<V>* from) const {
    for_pairs<S>(view, channel, block,
                 [&](S* at, int64_t k, int64_t r) FASTGAT_LAMBDA { *at += from[k][r]; });
  }

 private:
  template <class T, class F>
  FASTGAT_INLINE void for_pairs(const View view, int64_t channel, Block block, F f) const {
    const int64_t count = std::min(block.count, real_columns - block.first);
    const uint32_t* source = column + block.first;
    for (int64_t r = 0; r < rows; ++r) {
      T* row = view.row<T>(slab.sample, (first_row + r) * sources) + slab.head * view.head_stride + channel;
      for (int64_t k = 0; k < count; ++k) f(row + source[k] * view.row_stride, k, r);
    }
  }

  void list_columns() {
    const Mask mask = job.mask;
    const uint32_t* bits = mask.bits + slab.sample * mask.batch_stride + first_row * mask.words;
    const int64_t height = rows, width = sources;
    uint32_t* next = column;
    for (int64_t w = 0; 32 * w < width + kColumnGroup; ++w) {
      const int64_t left = std::clamp<int64_t>(width - 32 * w, 0, 32);
      const uint32_t in_range = (uint64_t(1) << left) - 1;
      Line<Bits>& words = words_[w] = {};
      uint32_t any = 0;
      for (int64_t r = 0; r < height && left; ++r) {
        any |= words[r] = mask.words ? bits[r * mask.words + w] & in_range : in_range;
      }
      if (any == ~0u) {
        for (int bit = 0; bit < 32; ++bit) next[bit] = 32 * w + bit;
        next += 32;
        continue;
      }
      for (; any; any &= any - 1) *next++ = 32 * w + __builtin_ctz(any);
    }
    real_columns = next - column;
    for (int spare = 0; spare < kColumnGroup; ++spare) next[spare] = width + spare;
  }

  Line<Bits>* const words_;
};

}  // namespace fastgat::cpu::FASTGAT_ISA
