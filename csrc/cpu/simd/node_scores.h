// GAT's two scores of each node, <value, att> for each head, and their gradients. Each is one pass over the
// values, where torch's products would take several.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vec/memory.h"

namespace fastgat::cpu::FASTGAT_ISA {

// Calls f(column, get, set) on the vectors of a head, where `get` and `set` leave out the lanes past its end.
template <class V, class F>
FASTGAT_INLINE void for_vectors_of_head(int64_t width, F f) {
  using S = Element<V>;
  using N = Narrow<S>;
  const auto whole = [&](int64_t column, auto lanes) FASTGAT_LAMBDA {
    using W = decltype(lanes);
    f(
        column, [](const S* at) FASTGAT_LAMBDA { return load<W>(at); },
        [](S* at, W v) FASTGAT_LAMBDA { store(at, v); });
  };
  int64_t column = 0;
  for (; column + kLanes<V> <= width; column += kLanes<V>) whole(column, V{});
  for (; kLanes<N> < kLanes<V> && column + kLanes<N> <= width; column += kLanes<N>) whole(column, N{});
  if (const int64_t left = width - column) {
    f(
        column, [=](const S* at) FASTGAT_LAMBDA { return load_first<N>(at, left); },
        [=](S* at, N v) FASTGAT_LAMBDA { store_first(at, v, left); });
  }
}

// Half of a vector's lanes take the sources' scores of some heads, and the other half the targets'.
template <class S>
void find_node_scores(const NodeScores p, int64_t begin, int64_t end) {
  using N = Narrow<S>;
  constexpr int kHeads = kLanes<N> / 2;
  const S *att_src = static_cast<const S*>(p.att_src), *att_dst = static_cast<const S*>(p.att_dst);
  for (int64_t row = begin; row < end; ++row) {
    const S* value = static_cast<const S*>(p.value) + row * p.heads * p.width;
    S* scores = static_cast<S*>(p.scores) + row * p.heads;
    for (int64_t first = 0; first < p.heads; first += kHeads) {
      N dots[kLanes<N>] = {};
      for_vectors_of_head<N>(p.width, [&](int64_t column, auto get, auto) FASTGAT_LAMBDA {
        unroll<kHeads>([&](auto h) FASTGAT_LAMBDA {
          const int64_t at = std::min<int64_t>(first + h, p.heads - 1) * p.width + column;
          const N lanes = get(value + at);
          dots[h] = fma(lanes, get(att_src + at), dots[h]);
          dots[kHeads + h] = fma(lanes, get(att_dst + at), dots[kHeads + h]);
        });
      });
      const N sums = sum_each(dots);
      const int64_t count = std::min<int64_t>(kHeads, p.heads - first);
      store_first(scores + first, sums, count);
      store_first(scores + p.rows * p.heads + first, rearranged<1, kLanes<N>, kHeads>(sums), count);
    }
  }
}

// Adds to d_value, and to d_att [2, H * D]. `p.scores` holds the scores' gradients.
template <class S>
void pass_node_scores_back(const NodeScores p, int64_t begin, int64_t end, S* d_att) {
  const int64_t columns = p.heads * p.width;
  const S *att_src = static_cast<const S*>(p.att_src), *att_dst = static_cast<const S*>(p.att_dst);
  for (int64_t row = begin; row < end; ++row) {
    const S *value = static_cast<const S*>(p.value) + row * columns,
            *d_scores = static_cast<const S*>(p.scores) + row * p.heads;
    S* d_value = static_cast<S*>(p.d_value) + row * columns;
    for (int64_t head = 0; head < p.heads; ++head) {
      const S d_src = d_scores[head], d_dst = d_scores[p.rows * p.heads + head];
      for_vectors_of_head<Wide<S>>(p.width, [&](int64_t column, auto get, auto set) FASTGAT_LAMBDA {
        const int64_t at = head * p.width + column;
        const auto lanes = get(value + at);
        using W = std::decay_t<decltype(lanes)>;
        const W src = splat<W>(d_src), dst = splat<W>(d_dst);
        set(d_value + at, fma(src, get(att_src + at), fma(dst, get(att_dst + at), get(d_value + at))));
        set(d_att + at, fma(src, lanes, get(d_att + at)));
        set(d_att + columns + at, fma(dst, lanes, get(d_att + columns + at)));
      });
    }
  }
}

// Runs forward if `d_att` is null, and else backward.
inline void node_scores(const NodeScores& p, int64_t begin, int64_t end, void* d_att) {
  const auto run = [&](auto* sums) {
    using S = std::decay_t<decltype(*sums)>;
    sums ? pass_node_scores_back(p, begin, end, sums) : find_node_scores<S>(p, begin, end);
  };
  p.is_double ? run(static_cast<double*>(d_att)) : run(static_cast<float*>(d_att));
}

}  // namespace fastgat::cpu::FASTGAT_ISA
