// The passes over a slab of a dense graph. cpu/simd/sparse/backward.h states the gradients. A tile sees whole
// rows, so one pass finds delta and then everything that needs it.
#include "common/dropout.h"
#include "cpu/simd/dense/products.h"
#include "cpu/simd/dense/scores.h"

namespace fastgat::cpu::FASTGAT_ISA {
namespace {

// One slab's share of the sources' gradients.
template <class S>
struct SourceSums {
  int64_t pitch;
  Matrix<S> value;
  S* src;  // [C, pitch], without the policy's `factor`

  // The pitch is an odd number of cache lines, so that channels fall into different cache sets.
  SourceSums(const Problem& p, Arena& arena)
      : pitch(round_up(p.by_src.count + kColumnGroup, 32) + 16),
        value(arena, p.by_src.count + kColumnGroup, p.width),
        src(arena.take<S>(std::max<int64_t>(p.channels, 1) * pitch)) {}
};

// Writes the gradient of nodes' scores or features from f(node - first, channel), which lacks the policy's
// `factor`.
template <class S, class F>
void write_node_gradients(const Problem& p, const View& view, const Slab& slab, int64_t first, int64_t count,
                          F f) {
  const auto constants = ScoreConstants<S>::template of<S>(p);
  with_tiled_score(p, [&](auto score) {
    using Score = decltype(score);
    const S* att = Score::kHasAtt ? p.in.att.row<S>(0, slab.head) : nullptr;
    const auto gradient = [&](int64_t r, int64_t c) FASTGAT_LAMBDA {
      return f(r, c) * Score::factor(constants, Score::kHasAtt ? att[c] : S(0));
    };
    if constexpr (Score::kHasChannels) {
      write_features<S>(p.dtype, view, p.channels, slab, first, count, [&](int64_t r, int64_t c) {
        Narrow<S> v{};
        unroll<kLanes<Narrow<S>>>([&](auto lane) FASTGAT_LAMBDA {
          if (c + lane < p.channels) v[int(lane)] = gradient(r, c + lane);
        });
        return v;
      });
    } else {
      for (int64_t r = 0; r < count; ++r) view.row<S>(slab.sample, first + r)[slab.head] = gradient(r, 0);
    }
  });
}

template <class S>
class DensePass {
 public:
  using V = Wide<S>;
  using L = Line<V>;

  DensePass(const DenseJob& job, const Slab& slab, bool is_backward)
      : arena{slab.scratch},
        job_(job),
        p_(job.problem),
        slab_(slab),
        tile_(job, slab, arena),
        scores_(tile_, arena),
        value_(arena, tile_.sources + kColumnGroup, p_.width),
        rows_(arena, tile_.kRows, p_.width),
        weights_(arena.take<L>(kBlockColumns)),
        staged_(arena.take<L>(kBlockColumns)),
        softmax_(arena.take<L>(tile_.sources + kColumnGroup)),
        g_(arena.take<L>(is_backward * (tile_.sources + kColumnGroup))),
        d_out_(arena.take<L>(p_.width)),
        d_dst_(arena.take<L>(scores_.channels)) {}

  Arena arena;

  void forward() {
    start_slab();
    tile_.for_each([&] {
      scores_.start_tile();
      const L shift = scores_.find_shifts(softmax_), ones{splat<V>(1), splat<V>(1)};
      Softmax<V> softmax[2] = {};
      rows_.clear(0, tile_.kRows);
      tile_.for_blocks([&](Block block) {
        const L sum = scores_.exponentials(block, shift, ones, softmax_ + block.first, weights_);
        both_halves([&](auto h) FASTGAT_LAMBDA { softmax[h].sum += sum.half[h]; });
        scale(block, weights_);
        gather_sources(tile_.column + block.first, block.count, tile_.rows, weights_, value_, rows_);
      });
      const L inverse_sum{softmax[0].inverse_sum(), softmax[1].inverse_sum()};
      write_features<S>(p_.dtype, job_.result, p_.width, slab_, tile_.first_row, tile_.rows,
                        [&](int64_t r, int64_t d) { return load<Narrow<S>>(rows_[r] + d) * inverse_sum[r]; });
      if (!p_.stats) return;
      tile_.write_targets(p_.stats, slab_.head, shift);
      tile_.write_targets(p_.stats, p_.stats.head_stride + slab_.head, inverse_sum);
    });
  }

  void weights() {
    scores_.start_slab();
    tile_.for_each([&] {
      resume_tile();
      tile_.for_blocks([&](Block block) {
        scores_.exponentials(block, shift_, inverse_sum_, nullptr, weights_);
        scale(block, weights_);
        tile_.add_to_pairs(job_.result, 0, block, weights_);
      });
    });
  }

  void backward() {
    start_slab();
    Arena shares{slab_.source_sums};
    const SourceSums<S> sums(p_, shares);
    std::memset(shares.base, 0, shares.used);
    const Gradients& d = job_.grads;
    tile_.for_each([&] {
      resume_tile();
      rows_.read(p_.dtype, d.out, slab_, tile_.first_row, tile_.rows);
      transpose(rows_, tile_.rows, d_out_);
      L mass{}, delta{};
      tile_.for_blocks([&](Block block) {
        const L share = scores_.exponentials(block, shift_, inverse_sum_, nullptr, softmax_ + block.first);
        both_halves([&](auto h) FASTGAT_LAMBDA { mass.half[h] += share.half[h]; });
        pass_values(block, sums.value);
        add_mean(block, delta, [](V g, int) FASTGAT_LAMBDA { return g; });
      });
      L rest{};  // what delta's rounding lost, as in `Target` of simd/sparse/backward.h
      tile_.for_blocks([&, delta](Block block) {
        add_mean(block, rest, [&](V g, int h) FASTGAT_LAMBDA { return g - delta.half[h]; });
      });
      both_halves([&](auto h) FASTGAT_LAMBDA { rest.half[h] = ratio(rest.half[h], mass.half[h]); });
      std::fill_n(d_dst_, scores_.channels, L{});
      tile_.for_blocks([&, delta, rest](Block block) {
        const L *softmax = softmax_ + block.first, *g = g_ + block.first;
        L* d_scores = weights_;
        each(block, [&](int64_t k, int h) FASTGAT_LAMBDA {
          d_scores[k].half[h] = softmax[k].half[h] * (g[k].half[h] - delta.half[h] - rest.half[h]);
        });
        if (d.in.edge_bias) tile_.add_to_pairs(d.in.edge_bias, 0, block, d_scores);
        scores_.add_gradients(block, d_scores, d_dst_, sums.src, sums.pitch);
      });
      write_node_gradients<S>(p_, d.in.dst, slab_, tile_.first_row, tile_.rows,
                              [&](int64_t r, int64_t c) { return d_dst_[c][r]; });
    });
  }

 private:
  template <class F>
  static FASTGAT_INLINE void each(Block block, F f) {
    for (int64_t k = 0; k < block.count; k += 2) {
      unroll<4>([&](auto i) FASTGAT_LAMBDA { f(k + i / 2, i % 2); });
    }
  }

  void start_slab() {
    scores_.start_slab();
    value_.read(p_.dtype, p_.in.value, slab_, 0, tile_.sources);
    value_.clear(tile_.sources, tile_.sources + kColumnGroup);
  }

  void resume_tile() {
    scores_.start_tile();
    shift_ = tile_.read_targets(p_.stats, slab_.head);
    inverse_sum_ = tile_.read_targets(p_.stats, p_.stats.head_stride + slab_.head);
  }

  // Calls f(k, half, dropout's factor) over a block.
  template <class F>
  FASTGAT_INLINE void for_dropout(Block block, F f) const {
    using U = Vec<uint32_t, kLanes<V>>;
    const U salt = splat<U>(dropout_salt<uint32_t>(*p_.dropout.seed, slab_.sample, slab_.head));
    const V factor = splat<V>(p_.dropout.scale);
    const uint32_t threshold = p_.dropout.threshold, *column = tile_.column + block.first;
    Line<U> first_word, room;  // of a row's first id; how far its low half is from a carry
    for (int64_t r = 0; r < tile_.kRows; ++r) {
      const int64_t id = (tile_.first_row + r) * tile_.sources;
      first_word[r] = dropout_word(id), room[r] = ~uint32_t(id);
    }
    each(block, [&](int64_t k, int h) FASTGAT_LAMBDA {
      const U word = first_word.half[h] + column[k] * kGolden - U(room.half[h] < column[k]);
      f(k, h, where_kept(dropout_hash(salt, word), threshold, factor));
    });
  }

  // Multiplies softmax weights by dropout's factor and edge_weight.
  void scale(Block block, L* x) const {
    if (p_.dropout.seed) for_dropout(block, [&](int64_t k, int h, V f) FASTGAT_LAMBDA { x[k].half[h] *= f; });
    if (!p_.in.edge_weight) return;
    tile_.read_pairs(p_.in.edge_weight, 0, block, staged_);
    each(block, [&](int64_t k, int h) FASTGAT_LAMBDA { x[k].half[h] *= staged_[k].half[h]; });
  }

  // From a block's P, finds its g and adds to the gradients of value and edge_weight.
  void pass_values(Block block, const Matrix<S>& d_value) {
    const Gradients& d = job_.grads;
    const uint32_t* column = tile_.column + block.first;
    L *softmax = softmax_ + block.first, *g = g_ + block.first, *weights = weights_, *staged = staged_;
    dot_pairs(column, block.count, d_out_, value_, g);
    if (d.attention) {
      tile_.read_pairs(d.attention, 0, block, staged);
      each(block, [&](int64_t k, int h) FASTGAT_LAMBDA { g[k].half[h] += staged[k].half[h]; });
    }
    const L* used = softmax;
    const auto times = [&](int64_t k, int h, V factor) FASTGAT_LAMBDA {
      weights[k].half[h] = used[k].half[h] * factor;
      g[k].half[h] *= factor;
    };
    if (p_.dropout.seed) for_dropout(block, times), used = weights;
    if (d.in.edge_weight) {
      each(block,
           [&](int64_t k, int h) FASTGAT_LAMBDA { staged[k].half[h] = softmax[k].half[h] * g[k].half[h]; });
      tile_.add_to_pairs(d.in.edge_weight, 0, block, staged);
    }
    if (p_.in.edge_weight) {
      tile_.read_pairs(p_.in.edge_weight, 0, block, staged);
      each(block, [&](int64_t k, int h) FASTGAT_LAMBDA { times(k, h, staged[k].half[h]); });
      used = weights;
    }
    scatter_targets(column, block.count, tile_.rows, used, rows_, d_value);
  }

  // total += the sum over a block of P * f(g, half)
  template <class F>
  FASTGAT_INLINE void add_mean(Block block, L& total, F f) const {
    const L *softmax = softmax_ + block.first, *g = g_ + block.first;
    V sums[2][2] = {};
    for (int64_t k = 0; k < block.count; k += 2) {
      unroll<4>([&](auto i) FASTGAT_LAMBDA {
        sums[i / 2][i % 2] =
            fma(softmax[k + i / 2].half[i % 2], f(g[k + i / 2].half[i % 2], i % 2), sums[i / 2][i % 2]);
      });
    }
    both_halves([&](auto h) FASTGAT_LAMBDA { total.half[h] += sums[0][h] + sums[1][h]; });
  }

  const DenseJob& job_;
  const Problem& p_;
  const Slab& slab_;
  DenseTile<S> tile_;
  DenseScores<S> scores_;
  const Matrix<S> value_, rows_;      // rows_: the tile's output, or its gradient
  L *const weights_, *const staged_;  // a block each
  L *const softmax_, *const g_;       // all columns
  L *const d_out_, *const d_dst_;
  L shift_, inverse_sum_;
};

template <class S>
void merge(const DenseJob& job, const Slab& slab, int64_t slabs) {
  const Problem& p = job.problem;
  Arena arena{slab.source_sums};
  const SourceSums<S> sums(p, arena);
  const int64_t stride = arena.used / sizeof(S), first = slab.begin, count = slab.end - first;
  write_features<S>(p.dtype, job.grads.in.value, p.width, slab, first, count, [&](int64_t r, int64_t d) {
    Narrow<S> sum{};
    for (int64_t s = 0; s < slabs; ++s) sum += load<Narrow<S>>(sums.value[first + r] + d + s * stride);
    return sum;
  });
  write_node_gradients<S>(p, job.grads.in.src, slab, first, count, [&](int64_t r, int64_t c) {
    S sum = 0;
    for (int64_t s = 0; s < slabs; ++s) sum += sums.src[c * sums.pitch + first + r + s * stride];
    return sum;
  });
}

template <class S>
DenseKernels kernels_for(const Problem& p, bool is_backward) {
  Arena shares{nullptr};
  SourceSums<S>(p, shares);
  return {DensePass<S>(DenseJob{p}, Slab{}, is_backward).arena.used,
          shares.used,
          [](const DenseJob& job, const Slab& slab) { DensePass<S>(job, slab, false).forward(); },
          [](const DenseJob& job, const Slab& slab) { DensePass<S>(job, slab, false).weights(); },
          [](const DenseJob& job, const Slab& slab) { DensePass<S>(job, slab, true).backward(); },
          merge<S>};
}

}  // namespace

DenseKernels dense(const Problem& p, bool is_backward) {
  return p.dtype == DType::kFloat64 ? kernels_for<double>(p, is_backward)
                                    : kernels_for<float>(p, is_backward);
}

}  // namespace fastgat::cpu::FASTGAT_ISA
