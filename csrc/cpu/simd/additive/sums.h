// Weighted sums of neighbours' features. The heads of a row are taken as one run of columns, a
// block of vectors at a time, so that the sums stay in registers at any H and D.
#pragma once

#include "cpu/simd/additive/weights.h"

namespace fastgat::cpu::FASTGAT_ISA::additive {

// With the sums under the two kinds of `Weights`, a row gets each of these that is present:
//
//   result = scale * sum        raw = the same in float32        sloped = scale * (sloped_sum - centre * sum)
template <class T>
struct Summing {
  Tile tile;
  int64_t heads, width;
  Strided<const T> features;  // of every node
  Weights weights;
  int64_t pitch;  // of the weights
  Strided<T> result;
  Strided<float> raw, sloped;
  const N *scale, *centre;  // of each row; null stands for 1 and 0
  Strided<const T> wanted;  // rows that the caller reads next: row r prefetches `row_of[r]`
  const int32_t* row_of;
};

// kCount vectors of type W from `column` on. The last one stops at the row's end, so it may overlap the one
// before; a row shorter than a vector is `kIsShort`. Runs of kSpan vectors lie in one head, or 0 if unknown.
template <class W, int kCount, int kSpan, bool kIsShort>
class Block {
 public:
  using Vector = W;
  static constexpr int kVectors = kCount;

  FASTGAT_INLINE Block(int64_t column, int64_t heads, int64_t width)
      : last_(kSpan || kIsShort
                  ? (kCount - 1) * kLanes<W>
                  : std::min<int64_t>((kCount - 1) * kLanes<W>, heads * width - column - kLanes<W>)),
        columns_(heads * width) {
    const float per_column = 1.0f / width;
    unroll<kCount>([&](auto v) FASTGAT_LAMBDA {
      const W middles = lane_numbers<W>() + (column + offset(v) + 0.5f);
      head_[v] = __builtin_convertvector(smaller(middles * per_column, splat<W>(heads - 1)), Index);
      first_head_[v] = head_[v][0];
    });
  }

  FASTGAT_INLINE int64_t offset(int v) const { return !kSpan && v == kCount - 1 ? last_ : v * kLanes<W>; }
  FASTGAT_INLINE int64_t last_column() const { return offset(kCount - 1) + kLanes<W> - 1; }
  // A number for each head, moved to the lanes of that head's columns in vector v.
  FASTGAT_INLINE W factor(const float* of_heads, int v) const {
    if constexpr (kSpan > 0) return splat<W>(of_heads[first_head_[v / kSpan * kSpan]]);
    return permute(load<N>(of_heads), head_[v]);
  }
  template <class T>
  FASTGAT_INLINE W get(const T* row, int v) const {
    return kIsShort ? load_first<W>(row, columns_) : load<W>(row + offset(v));
  }
  template <class T>
  FASTGAT_INLINE void set(T* row, int v, W lanes, bool streams) const {
    kIsShort ? store_first(row, lanes, columns_) : store(row + offset(v), lanes, streams);
  }
  template <class T>
  FASTGAT_INLINE void prefetch(const T* row) const {
    unroll<kCount>([&](auto v) FASTGAT_LAMBDA {
      if constexpr (v * kLanes<W> * sizeof(T) % 64 == 0) __builtin_prefetch(row + v * kLanes<W>);
    });
  }

 private:
  using Index = Vec<int32_t, kLanes<W>>;
  int64_t last_, columns_;
  Index head_[kCount];
  int64_t first_head_[kCount];
};

// Passes a type of `Block` as a value.
template <class W, int kCount, int kSpan = 0, bool kIsShort = false>
struct Blocks {
  using Type = Block<W, kCount, kSpan, kIsShort>;
};

template <class T, class B, bool kSloped>
__attribute__((noinline)) void sum_block(const Summing<T>& shared, int64_t column) {
  using W = typename B::Vector;
  const Summing<T> x = shared;  // a copy, which no store can change
  const B block(column, x.heads, x.width);
  const char* features = reinterpret_cast<const char*>(x.features.data + column);
  const auto row_of = [&, stride = x.features.stride * int64_t(sizeof(T))](int64_t node)
                          FASTGAT_LAMBDA { return reinterpret_cast<const T*>(features + node * stride); };
  const int32_t* upcoming = x.tile.upcoming_rows(B::kVectors * kLanes<W> * sizeof(T));
  const bool is_aligned = (uintptr_t(features) | x.features.stride * sizeof(T)) % 64 == 0;
  for (int64_t r = 0; r < x.tile.rows; ++r) {
    // The gathers crowd out the processor's own prefetching of the rows that come in order.
    if constexpr (B::kVectors > 1) {
      if (x.result && !x.result.streams) block.prefetch(x.result[r + 1] + column);
      if (x.raw && !x.raw.streams) block.prefetch(x.raw[r + 1] + column);
      if (kSloped && !x.sloped.streams) block.prefetch(x.sloped[r + 1] + column);
      if (kSloped && x.wanted) block.prefetch(x.wanted[x.row_of[r]] + column);
    }
    W sums[B::kVectors], sloped_sums[B::kVectors];
    unroll<B::kVectors>([&](auto v) FASTGAT_LAMBDA { sums[v] = sloped_sums[v] = W{}; });
    for (int64_t e = x.tile.begin(r), end = x.tile.end(r), at = e * x.pitch; e < end; ++e, at += x.pitch) {
      const T *other = row_of(x.tile.neighbor[e]), *ahead = row_of(upcoming[e]);
      asm("" : "+r"(other), "+r"(ahead));  // or each vector gets a base address of its own
      block.prefetch(ahead);
      if (!is_aligned) __builtin_prefetch(ahead + block.last_column());
      unroll<B::kVectors>([&](auto v) FASTGAT_LAMBDA {
        const W lanes = block.get(other, v);
        sums[v] = fma(block.factor(x.weights.unsloped + at, v), lanes, sums[v]);
        if constexpr (kSloped)
          sloped_sums[v] = fma(block.factor(x.weights.sloped + at, v), lanes, sloped_sums[v]);
      });
    }
    const auto write = [&](auto rows, auto f) FASTGAT_LAMBDA {
      auto* row = rows[r] + column;
      unroll<B::kVectors>([&](auto v) FASTGAT_LAMBDA { block.set(row, v, f(v), rows.streams); });
    };
    const auto of_row = [&](const N* factors, int v) FASTGAT_LAMBDA {
      return block.factor(reinterpret_cast<const float*>(factors + r), v);
    };
    if (x.scale) {
      unroll<B::kVectors>([&](auto v) FASTGAT_LAMBDA {
        const W scale = of_row(x.scale, v);
        if constexpr (kSloped) sloped_sums[v] = (sloped_sums[v] - sums[v] * of_row(x.centre, v)) * scale;
        sums[v] *= scale;
      });
    }
    if (x.result) write(x.result, [&](int v) FASTGAT_LAMBDA { return sums[v]; });
    if (x.raw) write(x.raw, [&](int v) FASTGAT_LAMBDA { return sums[v]; });
    if constexpr (kSloped) write(x.sloped, [&](int v) FASTGAT_LAMBDA { return sloped_sums[v]; });
  }
}

// Covers a row with the largest blocks that waste no vector.
template <class T, bool kSloped>
void sum_blocks(const Summing<T>& x) {
  const int64_t columns = x.heads * x.width;
  int64_t column = 0;
  const auto take = [&](auto tag) FASTGAT_LAMBDA {
    using B = typename decltype(tag)::Type;
    constexpr int64_t kStep = kLanes<typename B::Vector>, kColumns = B::kVectors * kStep;
    for (; columns - column > kColumns - kStep; column += kColumns) sum_block<T, B, kSloped>(x, column);
  };
  if (columns < kLanes<N>) {  // only float32 comes unpadded
    if constexpr (std::is_same_v<T, float>) take(Blocks<N, 1, 0, true>{});
    return;
  }
  if constexpr (!std::is_same_v<V, N>) {
    if (columns < kLanes<V>) return take(Blocks<N, 2>{}), take(Blocks<N, 1>{});
  }
  // The sums take half of the registers. Heads of whole vectors need no others to hold their places.
  constexpr int kPairs = kLanes<V> == 16 ? 8 : 4, kMost = kSloped || kLanes<V> == 16 ? kPairs : 2 * kPairs;
  constexpr int kSpan = std::min(32 / kLanes<V>, kPairs);
  if (x.width % (kSpan * kLanes<V>) == 0) take(Blocks<V, kMost, kSpan>{});
  if constexpr (std::is_same_v<V, N>) {
    if (x.width % kLanes<V> == 0) take(Blocks<V, kMost, 1>{});
  }
  if constexpr (kPairs > 4) take(Blocks<V, kPairs>{});
  take(Blocks<V, 4>{}), take(Blocks<V, 3>{}), take(Blocks<V, 2>{}), take(Blocks<V, 1>{});
}

template <class T>
void sum_features(const Summing<T>& x) {
  x.sloped ? sum_blocks<T, true>(x) : sum_blocks<T, false>(x);
}

}  // namespace fastgat::cpu::FASTGAT_ISA::additive
