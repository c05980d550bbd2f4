// The one loop that reads neighbours' features. What it does with them is an operation from sweep_ops.h.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/memory.h"

namespace fastgat::cpu::FASTGAT_ISA {

// A vector's place in a row of H * D features.
struct Place {
  int64_t head, column;
  int64_t index;  // counts the row's vectors
};

// A row shape known at compile time and small enough for its sums to stay in registers.
template <class Vector, int kHeads, int kWidth>
struct FixedShape {
  using V = Vector;
  static constexpr int kPerHead = kWidth / kLanes<V>, kRegisters = kHeads * kPerHead;
  static constexpr int kGroup = 1;
  static constexpr int64_t heads = kHeads, width = kWidth;

  static FASTGAT_INLINE int64_t pitch(const Job&) { return kHeads; }
  // Calls f(head, its lane) on each head, and done(first head) after each vector of heads.
  template <int kBlock, class F, class Done>
  static FASTGAT_INLINE void for_heads(F f, Done done) {
    unroll<kHeads / kBlock>([&](auto block) FASTGAT_LAMBDA {
      unroll<kBlock>([&](auto lane) FASTGAT_LAMBDA { f(block * kBlock + lane, lane); });
      done(block * kBlock);
    });
  }
  template <class F>
  static FASTGAT_INLINE void for_vectors(int64_t head, F f) {
    unroll<kPerHead>([&](auto v) FASTGAT_LAMBDA {
      f(Place{head, head * kWidth + v * kLanes<V>, head * kPerHead + v}, std::false_type{});
    });
  }
  static FASTGAT_INLINE V fresh_lanes(V, V all) { return all; }
};

// Any H, with D = kWidth or, if that is 0, any D of at least one vector. Sums stay in the first-level cache,
// and a group of edges shares each load and store of them. Whole rows are read in order, which suits the
// processor's own prefetchers.
template <class Vector, int kWidth = 0, int kGroupEdges = 4>
struct AnyShape {
  using V = Vector;
  static constexpr int kRegisters = 0, kGroup = kGroupEdges;
  int64_t heads, width;

  static FASTGAT_INLINE int64_t pitch(const Job& job) { return job.pitch; }
  template <int kBlock, class F, class Done>
  FASTGAT_INLINE void for_heads(F f, Done done) const {
    for (int64_t first = 0; first < heads; first += kBlock) {
      const int64_t count = heads - first < kBlock ? heads - first : kBlock;
#pragma GCC unroll 1
      for (int64_t lane = 0; lane < count; ++lane) f(first + lane, lane);
      done(first);
    }
  }
  // Where D is no multiple of the lanes, a last vector ends with the head and overlaps the one before.
  template <class F>
  FASTGAT_INLINE void for_vectors(int64_t head, F f) const {
    if constexpr (kWidth > 0) {
      FixedShape<V, 1, kWidth>::for_vectors(head, f);
    } else {
      const int64_t whole = uint64_t(width) / kLanes<V>, has_tail = width % kLanes<V> != 0;
      const int64_t column = head * width, index = head * (whole + has_tail);
#pragma GCC unroll 1
      for (int64_t v = 0; v < whole; ++v)
        f(Place{head, column + v * kLanes<V>, index + v}, std::false_type{});
      if (has_tail) f(Place{head, column + width - kLanes<V>, index + whole}, std::true_type{});
    }
  }
  // `all` in the lanes that only the last vector covers, and `old` in the overlap.
  FASTGAT_INLINE V fresh_lanes(V old, V all) const {
    return lane_numbers<V>() >= Element<V>(kLanes<V> - uint64_t(width) % kLanes<V>) ? all : old;
  }
};

// What a sweep reads and writes. Rows are those of one sample.
template <class T>
struct Operands {
  using S = Sum<T>;
  View own, other;         // features of the tile's rows, and of their neighbours
  int64_t width;           // of a head
  const S* weights;        // per edge and head, for operations that sum
  S* dots;                 // per edge and head, for operations that reduce over a head
  View out;                // takes each row's sums
  int64_t partial_offset;  // where a chunk's go instead
};

// How many edges ahead a neighbour's row is requested, and how much of it.
constexpr int64_t kPrefetchEdges = 8, kPrefetchBytes = 256;

template <class T, class Op, class Shape>
__attribute__((noinline)) void sweep_shape(const Job& job, const Tile& tile_, const Scratch& scratch,
                                           const Operands<T>& operands, const Op& op_, const Shape shape) {
  using S = Sum<T>;
  using V = typename Shape::V;
  constexpr int kBlock = kLanes<Narrow<S>>;
  // Copies, so that the compiler need not read them again after every store.
  const Tile tile = tile_;
  const Operands<T> x = operands;
  const Op op = op_;
  const int64_t pitch = shape.pitch(job), row_bytes = shape.heads * shape.width * sizeof(T);
  const T* others = x.other.template row<T>(tile.sample, 0);

  V registers[Shape::kRegisters + 1];
  V* sums = Shape::kRegisters ? registers : static_cast<V*>(scratch.sums[0]);
  V* totals = static_cast<V*>(scratch.sums[1]);  // over all rows of the tile
  Narrow<S> dots[Shape::kGroup][kBlock] = {};
  const auto for_places = [&](auto f) FASTGAT_LAMBDA {
    shape.template for_heads<kBlock>([&](int64_t head, auto) FASTGAT_LAMBDA { shape.for_vectors(head, f); },
                                     [](int64_t) {});
  };
  if constexpr (Op::kTotals) for_places([&](Place at, auto) FASTGAT_LAMBDA { totals[at.index] = V{}; });

  for (int64_t r = 0; r < tile.rows; ++r) {
    const int64_t row = tile.first_row + r, end = tile.end(r);
    const T* own = Op::kReadsOwn ? x.own.template row<T>(tile.sample, row) : nullptr;

    const auto visit = [&](int64_t first, auto count) FASTGAT_LAMBDA {
      constexpr int kCount = count;
      const T* other[kCount];
      typename Op::Edge edge[kCount];
      unroll<kCount>([&](auto u) FASTGAT_LAMBDA {
        other[u] = others + tile.neighbor[first + u] * x.other.row_stride;
        edge[u] = op.edge(tile, row, first + u);
        if (first + u + kPrefetchEdges >= tile.edges_left) return;
        const T* ahead = others + tile.neighbor[first + u + kPrefetchEdges] * x.other.row_stride;
        unroll<kPrefetchBytes / 64>([&](auto line) FASTGAT_LAMBDA {
          if (line * 64 < row_bytes) __builtin_prefetch(reinterpret_cast<const char*>(ahead) + line * 64);
        });
      });
      const auto visit_head = [&](int64_t head, auto lane) FASTGAT_LAMBDA {
        V weight[kCount] = {}, dot[kCount];
        unroll<kCount>([&](auto u) FASTGAT_LAMBDA {
          if constexpr (Op::kSums) weight[u] = splat<V>(x.weights[(first + u) * pitch + head]);
          dot[u] = V{};
        });
        shape.for_vectors(head, [&](Place at, auto is_tail) FASTGAT_LAMBDA {
          const V mine = Op::kReadsOwn ? load<V>(own + at.column) : V{};
          V sum = Op::kSums ? sums[at.index] : V{}, total = Op::kTotals ? totals[at.index] : V{};
          unroll<kCount>([&](auto u) FASTGAT_LAMBDA {
            const V before = dot[u];
            op.step(edge[u], at, mine, load<V>(other[u] + at.column), weight[u], sum, total, dot[u]);
            if constexpr (Op::kDots && is_tail) dot[u] = shape.fresh_lanes(before, dot[u]);
          });
          if constexpr (Op::kSums) sums[at.index] = sum;
          if constexpr (Op::kTotals) totals[at.index] = total;
        });
        if constexpr (Op::kDots)
          unroll<kCount>([&](auto u) FASTGAT_LAMBDA { dots[u][lane] = narrowed(dot[u]); });
      };
      shape.template for_heads<kBlock>(visit_head, [&](int64_t head) FASTGAT_LAMBDA {
        if constexpr (Op::kDots) {
          unroll<kCount>(
              [&](auto u) FASTGAT_LAMBDA { store(x.dots + (first + u) * pitch + head, sum_each(dots[u])); });
        }
      });
    };

    if constexpr (Op::kSums) for_places([&](Place at, auto) FASTGAT_LAMBDA { sums[at.index] = V{}; });
    int64_t e = tile.begin(r);
    for (; e + Shape::kGroup <= end; e += Shape::kGroup)
      visit(e, std::integral_constant<int, Shape::kGroup>{});
    unroll<Shape::kGroup - 1>([&](auto less) FASTGAT_LAMBDA {
      if (end - e == less + 1) visit(e, std::integral_constant<int, less + 1>{});
    });
    if constexpr (Op::kSums) {
      const auto write = [&](auto* to) FASTGAT_LAMBDA {
        for_places([&](Place at, auto)
                       FASTGAT_LAMBDA { store(to + at.column, op.finish(r, at, sums[at.index])); });
      };
      if (tile.partial) {
        write(static_cast<S*>(tile.partial) + x.partial_offset);
      } else {
        write(x.out.template row<T>(tile.sample, row));
      }
    }
  }

  if constexpr (Op::kTotals) {
    S* to = static_cast<S*>(scratch.d_att);
    for_places([&](Place at, auto is_tail) FASTGAT_LAMBDA {
      const V old = load<V>(to + at.column), all = old + totals[at.index];
      store(to + at.column, is_tail ? shape.fresh_lanes(old, all) : all);
    });
  }
}

// Runs `op` over a tile. The common shapes have code of their own where the operation is a common one too.
template <class T, class Op>
FASTGAT_INLINE void sweep(const Job& job, const Tile& tile, const Scratch& scratch, const Operands<T>& x,
                          const Op& op) {
  using S = Sum<T>;
  const int64_t heads = job.problem.heads, width = x.width;
  const auto run = [&](auto shape) FASTGAT_LAMBDA { sweep_shape(job, tile, scratch, x, op, shape); };
  if constexpr (std::is_same_v<S, float> && Op::kIsCommon) {
    if (heads == 8 && width == 8) return run(FixedShape<Narrow<S>, 8, 8>{});
    if (width == 32) return run(AnyShape<Wide<S>, 32>{heads, width});
    if (width >= kLanes<Wide<S>>) return run(AnyShape<Wide<S>>{heads, width});
    run(AnyShape<Narrow<S>>{heads, width});
  } else {
    run(AnyShape<Narrow<S>, 0, 1>{heads, width});
  }
}

}  // namespace fastgat::cpu::FASTGAT_ISA
