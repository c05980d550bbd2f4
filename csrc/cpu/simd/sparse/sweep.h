// The general kernels' one loop over neighbours' features, for a tile and one vector of heads. An operation
// says what to do with them. Its arithmetic for each edge runs in this loop, while the next rows arrive.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/simd/sparse/shapes.h"
#include "cpu/simd/vec/memory.h"

namespace fastgat::cpu::FASTGAT_ISA {

// What a sweep reads and writes.
struct Operands {
  View own, other;         // features of the tile's rows, and of their neighbours
  int64_t width;           // of a head
  View out;                // takes each row's sums
  int64_t partial_offset;  // where a chunk's sums go instead
  bool streams;            // `Job::streams`
};

// An operation has these steps, of which `Operation` supplies the ones that most share. Their numbers have a
// lane for each head and each edge of a pack.
//
//   Row start(r)                    before the edges of the tile's row r
//   Edges begin(Row&, pack)         before a pack's features; Edges::weight multiplies them
//   step(Edges, edge, place, ...)   for each vector of them: adds to the row's sum, tile's total or dot
//   take(Row&, Edges, pack, dots)   after them
//   scales end(Row&, r)             after the row's edges, with a lane for each head
//   finish(place, sum, scale)       what to store for a vector of the row's sums
//
// It also has `heads`, and `kIsRare`, which saves build time by giving it only the most general shape.
template <bool kWithSums, bool kWithDots>
struct Operation {
  static constexpr bool kSums = kWithSums, kDots = kWithDots, kReadsOwn = kWithDots;
  static constexpr bool kTotals = false;  // whether edges add to the tile's totals, which are att's gradient
  // Whether a row is summed in runs of kRunEdges, which rounds less. The runs' sums take the totals' place.
  static constexpr bool kSumsInRuns = false;

  FASTGAT_INLINE void prefetch(int64_t) const {}
  template <class Edges, class V>
  FASTGAT_INLINE void step(const Edges&, int, Place, V own, V other, V weight, V& sum, V&, V& dot) const {
    if constexpr (kSums) sum = fma(weight, other, sum);
    if constexpr (kDots) dot = fma(own, other, dot);
  }
  template <class V>
  FASTGAT_INLINE V finish(Place, V sum, V) const {
    return sum;
  }
};

// Up to this many bytes of the next row are requested. The processor finds the rest of a longer row by
// itself.
constexpr int64_t kPrefetchRowBytes = 1024;

template <class T, class Op, class Shape>
__attribute__((noinline)) void sweep_shape(const Op& shared_op, const Operands& operands,
                                           const Scratch& scratch, const Shape shape) {
  using S = Sum<T>;
  using V = typename Shape::V;
  // Copies, so that the compiler need not read them again after every store.
  const Op op = shared_op;
  const Operands x = operands;
  const Tile tile = op.heads.tile;
  const int64_t offset = op.heads.first * shape.width, row_bytes = shape.heads * shape.width * sizeof(T);
  const T* others = x.other.row<T>(tile.sample, 0) + offset;
  const int32_t* upcoming = tile.upcoming_rows(row_bytes);

  V registers[Shape::kRegisters + 1];
  V* sums = Shape::kRegisters ? registers : static_cast<V*>(scratch.sums);
  V* totals = static_cast<V*>(scratch.tile_d_att);
  typename Shape::Dots dots[Shape::kGroup] = {};
  const auto for_places = [&](auto f) FASTGAT_LAMBDA {
    shape.for_heads([&](int64_t head) FASTGAT_LAMBDA { shape.for_vectors(head, f); });
  };
  if constexpr (Op::kTotals) for_places([&](Place at, auto) FASTGAT_LAMBDA { totals[at.index] = V{}; });

  for (int64_t r = 0; r < tile.rows; ++r) {
    const T* own = Op::kReadsOwn ? x.own.row<T>(tile.sample, tile.first_row + r) + offset : nullptr;
    auto row = op.start(r);
    // The gathers crowd out the processor's own prefetching of the rows that come in order.
    for (int64_t at = 0; at < std::min(row_bytes, kPrefetchRowBytes); at += 64) {
      const int64_t next = tile.first_row + r + 1, column = offset + at / int64_t(sizeof(T));
      if constexpr (Op::kReadsOwn) __builtin_prefetch(x.own.row<T>(tile.sample, next) + column);
      if (Op::kSums && !x.streams) __builtin_prefetch(x.out.row<T>(tile.sample, next) + column);
    }
    [[maybe_unused]] const int64_t first_run_end = tile.begin(r) + kRunEdges;
    [[maybe_unused]] int64_t run_end = first_run_end;
    const auto visit = [&](auto first, auto packs) FASTGAT_LAMBDA {
      if constexpr (Op::kSumsInRuns) {
        if (first.first == run_end) {
          for_places([&](Place at, auto) FASTGAT_LAMBDA {
            totals[at.index] = run_end == first_run_end ? sums[at.index] : totals[at.index] + sums[at.index];
            sums[at.index] = V{};
          });
          run_end += kRunEdges;
        }
      }
      constexpr int kInPack = decltype(first)::kCount, kPacks = packs, kCount = kPacks * kInPack;
      // Too many to stay in registers, the row's own features would be copied to the stack.
      if constexpr (Op::kReadsOwn && Op::kSums && Shape::kRegisters > 4) asm volatile("" : "+r"(own));
      const T *other[kCount], *ahead[kCount];
      typename Op::Edges edges[kPacks];
      typename Shape::Factors weights[kPacks];
      unroll<kCount>([&](auto u) FASTGAT_LAMBDA {
        const int64_t e = first.first + u;
        other[u] = others + tile.neighbor[e] * x.other.row_stride;
        ahead[u] = others + upcoming[e] * x.other.row_stride;
        op.prefetch(upcoming[e]);
      });
      unroll<kPacks>([&](auto i) FASTGAT_LAMBDA {
        edges[i] = op.begin(row, first.moved(i));
        if constexpr (Op::kSums) weights[i] = edges[i].weight;
      });
      shape.for_heads([&](int64_t head) FASTGAT_LAMBDA {
        V weight[kCount] = {}, dot[kCount] = {};
        if constexpr (Op::kSums)
          unroll<kCount>([&](auto u) FASTGAT_LAMBDA { weight[u] = weights[u / kInPack](u % kInPack, head); });
        shape.for_vectors(head, [&](Place at, auto is_tail) FASTGAT_LAMBDA {
          const V mine = Op::kReadsOwn ? load<V>(own + at.column) : V{};
          V sum = Op::kSums ? sums[at.index] : V{}, total = Op::kTotals ? totals[at.index] : V{};
          unroll<kCount>([&](auto u) FASTGAT_LAMBDA {
            // Where the place is a constant, only the first vector of a cache line asks for it.
            const int64_t in_line = at.offset * sizeof(T) % 64;
            if (!__builtin_constant_p(in_line) || in_line == 0) __builtin_prefetch(ahead[u] + at.column);
            const V before = dot[u];
            op.step(edges[u / kInPack], u % kInPack, at, mine, load<V>(other[u] + at.column), weight[u], sum,
                    total, dot[u]);
            if constexpr (Op::kDots && is_tail) dot[u] = shape.fresh_lanes(before, dot[u]);
          });
          if constexpr (Op::kSums) sums[at.index] = sum;
          if constexpr (Op::kTotals) totals[at.index] = total;
        });
        if constexpr (Op::kDots) unroll<kCount>([&](auto u) FASTGAT_LAMBDA { dots[u].set(head, dot[u]); });
      });
      if constexpr (Op::kDots) {
        unroll<kPacks>([&](auto i) FASTGAT_LAMBDA {
          op.take(row, edges[i], first.moved(i), Shape::Dots::sum(dots + i * kInPack, kInPack));
        });
      }
    };

    if constexpr (Op::kSums) for_places([&](Place at, auto) FASTGAT_LAMBDA { sums[at.index] = V{}; });
    for_groups<S, Shape::kGroup>(tile, r, visit);
    if constexpr (Op::kSumsInRuns) {
      static_assert(!Op::kTotals && kRunEdges % Shape::kGroup == 0);
      if (run_end > first_run_end)
        for_places([&](Place at, auto) FASTGAT_LAMBDA { sums[at.index] += totals[at.index]; });
    }
    typename Shape::Factors scales;
    scales = for_each_edge(op.end(row, r));
    if constexpr (Op::kSums) {
      const auto write = [&](auto* to) FASTGAT_LAMBDA {
        for_places([&](Place at, auto) FASTGAT_LAMBDA {
          store(to + offset + at.column, op.finish(at, sums[at.index], scales(0, at.head)),
                x.streams && !tile.partial);
        });
      };
      S* partial = tile.partial ? static_cast<S*>(tile.partial) + x.partial_offset : nullptr;
      if constexpr (std::is_same_v<S, T>) {
        write(partial ? partial : x.out.row<T>(tile.sample, tile.first_row + r));
      } else {
        partial ? write(partial) : write(x.out.row<T>(tile.sample, tile.first_row + r));
      }
    }
  }

  if constexpr (Op::kTotals) {
    S* to = static_cast<S*>(scratch.d_att) + offset;
    for_places([&](Place at, auto is_tail) FASTGAT_LAMBDA {
      const V old = load<V>(to + at.column), all = old + totals[at.index];
      store(to + at.column, is_tail ? shape.fresh_lanes(old, all) : all);
    });
  }
}

// Runs an operation on the dot products that an earlier pass left in `dots`, with no features read. Returns
// false, and does nothing, if there are none.
template <class Op>
FASTGAT_INLINE bool replay(const Op op, const View& dots) {
  if (!dots) return false;
  const Tile tile = op.heads.tile;
  const auto column = op.heads.column(dots);
  const int32_t* upcoming = tile.upcoming(kMaxPrefetchEdges);
  const int32_t* upcoming_id = tile.upcoming_ids(kTermPrefetchEdges);
  for (int64_t r = 0; r < tile.rows; ++r) {
    auto row = op.start(r);
    op.heads.for_packs(r, [&](auto pack) FASTGAT_LAMBDA {
      for_edges(pack, [&](int64_t e) FASTGAT_LAMBDA {
        op.prefetch(upcoming[e]), __builtin_prefetch(column.data + upcoming_id[e] * column.stride);
      });
      const auto kept = [&](int64_t e) FASTGAT_LAMBDA { return op.heads.get(column, tile.edge[e]); };
      op.take(row, op.begin(row, pack), pack, pack.map(kept));
    });
    op.end(row, r);
  }
  return true;
}

template <class T, class Op>
FASTGAT_INLINE void sweep(const Op& op, const Operands& x, const Scratch& scratch) {
  constexpr Tuning kTuning = Op::kIsRare                ? Tuning::kNone
                             : std::is_same_v<T, float> ? Tuning::kFixed
                                                        : Tuning::kWide;
  with_shape<Sum<T>, kTuning>(op.heads.count, x.width,
                              [&](auto shape) FASTGAT_LAMBDA { sweep_shape<T>(op, x, scratch, shape); });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
