// A tile's scores and their gradients, from the score's policy. GAT's score counts as having one channel.
#pragma once

#include "common/scores/scores.h"
#include "common/softmax.h"
#include "cpu/simd/dense/tile.h"

namespace fastgat::cpu::FASTGAT_ISA {

// Calls f with the problem's policy. The tiles take only scores that are an activated sum: the router has
// other kernels for the rest.
template <class F>
FASTGAT_INLINE void with_tiled_score(const Problem& p, F f) {
  with_score(p, [&](auto score) FASTGAT_LAMBDA {
    if constexpr (decltype(score)::kIsActivated) f(score);
  });
}

template <class S>
class DenseScores {
 public:
  using V = Wide<S>;
  using L = Line<V>;
  const int64_t channels;

  DenseScores(const DenseTile<S>& tile, Arena& arena)
      : channels(std::max<int64_t>(tile.job.problem.channels, 1)),
        tile_(tile),
        p_(tile.job.problem),
        constants_(ScoreConstants<V>::template of<S>(p_)),
        padded_sources_(round_up(tile.sources + kColumnGroup, kLanes<V>)),
        src_(arena, p_.has_channels() ? padded_sources_ : padded_sources_ / kLanes<Narrow<S>>, channels),
        rows_(arena, tile.kRows, channels),
        dst_(arena.take<L>(channels)),
        term_(arena.take<L>(kBlockColumns)),
        src_above_(arena.take<S>(padded_sources_)),
        src_below_(arena.take<S>(padded_sources_)) {
    if (!p_.has_channels()) src_.pitch = 1;
  }

  void start_slab() {
    const Slab& slab = tile_.slab;
    src_.clear(tile_.sources, padded_sources_);
    if (p_.has_channels()) return src_.read(p_.dtype, p_.in.src, slab, 0, tile_.sources);
    for (int64_t j = 0; j < tile_.sources; ++j) {
      src_.data[j] = p_.in.src.row<S>(slab.sample, j)[slab.head * p_.in.src.head_stride];
    }
    factor_sources();
  }

  void start_tile() {
    if (!p_.has_channels()) {
      *dst_ = tile_.read_targets(p_.in.dst, tile_.slab.head * p_.in.dst.head_stride);
      return;
    }
    rows_.read(p_.dtype, p_.in.dst, tile_.slab, tile_.first_row, tile_.rows);
    transpose(rows_, tile_.rows, dst_);
  }

  // A number for each target that no score exceeds, and that its largest is not far below. `kept` takes what
  // `exponentials` will need of each column.
  L find_shifts(L* kept) const {
    Softmax<V> softmax[2] = {Softmax<V>::empty(), Softmax<V>::empty()};
    if (is_factored_) {
      both_halves([&](auto h) FASTGAT_LAMBDA {
        softmax[h].raise_max(constants_.activation(dst_->half[h] + src_max_));
      });
    } else {
      tile_.for_blocks([&](Block block) {
        L* e = kept + block.first;
        scores(block, e);
        for (int64_t k = 0; k < block.count; ++k) {
          both_halves([&](auto h) FASTGAT_LAMBDA { softmax[h].raise_max(e[k].half[h]); });
        }
      });
    }
    return {softmax[0].shift(), softmax[1].shift()};
  }

  // to = scale * exp(score - shift), which is 0 off the edges. `kept` is the block's part of what
  // `find_shifts` left, or null. Returns the sum over the block.
  L exponentials(Block block, const L shift, const L scale, const L* kept, L* to) const {
    L sum{};
    const auto fill = [&](auto weight) FASTGAT_LAMBDA {
      for (int64_t k = 0; k < block.count; k += 2) {
        unroll<4>([&](auto i) FASTGAT_LAMBDA {
          sum.half[i % 2] += to[k + i / 2].half[i % 2] = weight(k + i / 2, i % 2);
        });
      }
    };
    if (!is_factored_) {
      if (!kept) scores(block, to), kept = to;
      fill([&](int64_t k, int h)
               FASTGAT_LAMBDA { return exp(kept[k].half[h] - shift.half[h]) * scale.half[h]; });
      return sum;
    }
    L above, below;
    both_halves([&](auto h) FASTGAT_LAMBDA {
      const V z = dst_->half[h] + src_max_;
      above.half[h] = exp(z * constants_.activation.above - shift.half[h]) * scale.half[h];
      below.half[h] = exp(z * constants_.activation.below - shift.half[h]) * scale.half[h];
    });
    const DenseTile<S> tile = tile_;
    const S *src_above = src_above_, *src_below = src_below_;
    fill([&](int64_t k, int h) FASTGAT_LAMBDA {
      const uint32_t j = tile.column[block.first + k];
      return tile.masked(j, h, larger(above.half[h] * src_above[j], below.half[h] * src_below[j]));
    });
    return sum;
  }

  // From the gradients of a block's scores, adds to those of the targets [C], of the sources
  // [C, source_pitch], of att and of the edge term. The first two still lack the policy's `factor`.
  void add_gradients(Block block, const L* d_scores, L* d_dst, S* d_src, int64_t source_pitch) const {
    with_tiled_score(p_, [&](auto score) FASTGAT_LAMBDA {
      using Score = decltype(score);
      for (int64_t c = 0; c < channels; ++c) {
        S* to = d_src + c * source_pitch;
        if (p_.in.edge_term) {
          read_term(c, block);
          add_channel_gradients<Score, true>(c, block, d_scores, d_dst[c], to);
          const View& d_term = tile_.job.grads.in.edge_term;
          if (d_term) tile_.add_to_pairs(d_term, c, block, term_);
        } else {
          add_channel_gradients<Score, false>(c, block, d_scores, d_dst[c], to);
        }
      }
    });
  }

 private:
  // The widest spread of a head's scores for which they are factored. Their sum then stays above exp(-this).
  static constexpr S kMaxSpread = 30;

  template <class Score>
  FASTGAT_INLINE V att(int64_t c) const {
    return Score::kHasAtt ? splat<V>(p_.in.att.row<S>(0, tile_.slab.head)[c]) : V{};
  }

  // With slopes 0 <= b <= a, exp(LeakyReLU(s + t)) = max(exp(a s) exp(a t), exp(b s) exp(b t)): so plain GAT
  // needs an exponential for each node, and none for a pair.
  void factor_sources() {
    const S above = p_.slope_above, below = p_.slope_below, *src = src_.data;
    S low = INFINITY, high = -INFINITY, poison = 0;
    for (int64_t j = 0; j < tile_.sources; ++j) {
      low = std::min(low, src[j]), high = std::max(high, src[j]), poison += src[j] * 0;
    }
    const bool may_factor = !p_.in.edge_term && !p_.in.edge_bias && 0 <= below && below <= above;
    is_factored_ = may_factor && tile_.sources && (high - low) * above + poison <= kMaxSpread;
    src_max_ = high;
    for (int64_t j = 0; is_factored_ && j < padded_sources_; j += kLanes<V>) {
      const V gap = -larger(high - load<V>(src + j), V{});  // spare sources may lie above
      store(src_above_ + j, exp(gap * above));
      store(src_below_ + j, exp(gap * below));
    }
  }

  void read_term(int64_t c, Block block) const {
    if (!p_.has_channels()) return tile_.read_pairs(p_.in.edge_term, 0, block, term_);
    with_storage<S>(p_.dtype, [&](auto stored) {
      tile_.template read_pairs<decltype(stored)>(p_.in.edge_term, c, block, term_);
    });
  }

  // A block's scores, with -inf off the edges.
  void scores(Block block, L* e) const {
    const uint32_t* column = tile_.column + block.first;
    const auto each = [&](auto f) FASTGAT_LAMBDA {
      for (int64_t k = 0; k < block.count; ++k) both_halves([&](auto h) FASTGAT_LAMBDA { f(k, h); });
    };
    const ScoreConstants<V> constants = constants_;
    const Matrix<S> src = src_;
    with_tiled_score(p_, [&](auto score) FASTGAT_LAMBDA {
      using Score = decltype(score);
      if (p_.in.edge_term) {
        std::fill_n(e, block.count, L{});
        for (int64_t c = 0; c < channels; ++c) {
          read_term(c, block);
          const V weight = att<Score>(c);
          each([&](int64_t k, int h) FASTGAT_LAMBDA {
            const Channel<V> channel(dst_[c].half[h], splat<V>(src[column[k]][c]), term_[k].half[h]);
            const auto [left, right] = Score::summand(constants, channel, weight);
            e[k].half[h] = fma(left, right, e[k].half[h]);
          });
        }
        each([&](int64_t k, int h) FASTGAT_LAMBDA { e[k].half[h] = Score::scaled(constants, e[k].half[h]); });
      } else if constexpr (Score::kHasChannels) {
        for (int64_t k = 0; k < block.count; k += 4) sum_channels<Score>(column + k, e + k);
      } else {
        const L dst = *dst_;
        each([&](int64_t k, int h) FASTGAT_LAMBDA {
          const auto [left, right] =
              Score::summand(constants, Channel<V>(dst.half[h], splat<V>(src.data[column[k]])), V{});
          e[k].half[h] = Score::scaled(constants, left * right);
        });
      }
    });
    if (p_.in.edge_bias) {
      tile_.read_pairs(p_.in.edge_bias, 0, block, term_);
      each([&](int64_t k, int h) FASTGAT_LAMBDA { e[k].half[h] += term_[k].half[h]; });
    }
    const DenseTile<S> tile = tile_;
    each([&](int64_t k, int h)
             FASTGAT_LAMBDA { e[k].half[h] = tile.masked(column[k], h, e[k].half[h], V{} - INFINITY); });
  }

  // The scores of four columns, whose sums stay in registers.
  template <class Score>
  FASTGAT_INLINE void sum_channels(const uint32_t* column, L* e) const {
    const S* src[4];
    unroll<4>([&](auto m) FASTGAT_LAMBDA { src[m] = src_[column[m]]; });
    V sums[8] = {};
    for (int64_t c = 0; c < channels; ++c) {
      const V weight = att<Score>(c);
      unroll<8>([&](auto i) FASTGAT_LAMBDA {
        const Channel<V> channel(dst_[c].half[i % 2], splat<V>(src[i / 2][c]));
        const auto [left, right] = Score::summand_of_shared_att(constants_, channel, weight);
        sums[i] = fma(left, right, sums[i]);
      });
    }
    unroll<8>([&](auto i) FASTGAT_LAMBDA { e[i / 2].half[i % 2] = Score::scaled(constants_, sums[i]); });
  }

  // With kTerm, `term_` holds the channel's edge term, and is left holding its gradient.
  template <class Score, bool kTerm>
  FASTGAT_INLINE void add_channel_gradients(int64_t c, Block block, const L* d_scores, L& d_dst,
                                            S* d_src) const {
    using N = Narrow<S>;
    const uint32_t* column = tile_.column + block.first;
    const ScoreConstants<V> constants = constants_;
    const V factor = Score::factor(constants, att<Score>(c));
    const S* src = src_.data + c;
    const int64_t pitch = Score::kHasChannels ? src_.pitch : 1;
    const L dst = dst_[c];
    L d_own{}, d_att{};
    for (int64_t first = 0; first < block.count; first += kLanes<N>) {
      N by_source[kLanes<N>];
      unroll<kLanes<N>>([&](auto lane) FASTGAT_LAMBDA {
        const int64_t k = first + lane;
        const V other = splat<V>(src[column[k] * pitch]);
        V d_z[2];
        both_halves([&](auto h) FASTGAT_LAMBDA {
          const auto channel =
              kTerm ? Channel<V>(dst.half[h], other, term_[k].half[h]) : Channel<V>(dst.half[h], other);
          d_own.half[h] += d_z[h] = d_scores[k].half[h] * Score::by_src(constants, channel);
          if constexpr (Score::kHasAtt) d_att.half[h] = fma(d_z[h], channel.z, d_att.half[h]);
          if constexpr (kTerm) term_[k].half[h] = d_z[h] * factor;
        });
        by_source[lane] = narrowed(d_z[0] + d_z[1]);
      });
      const N sums = sum_each(by_source);
      if (column[first + kLanes<N> - 1] - column[first] == kLanes<N> - 1) {
        store(d_src + column[first], load<N>(d_src + column[first]) + sums);
      } else {
        unroll<kLanes<N>>([&](auto lane) FASTGAT_LAMBDA { d_src[column[first + lane]] += sums[int(lane)]; });
      }
    }
    both_halves([&](auto h) FASTGAT_LAMBDA { d_dst.half[h] += d_own.half[h]; });
    if constexpr (Score::kHasAtt) {
      const N lanes = narrowed(d_att.half[0] + d_att.half[1]);
      double sum = 0;
      unroll<kLanes<N>>([&](auto lane) FASTGAT_LAMBDA { sum += lanes[int(lane)]; });
      tile_.slab.d_att[c] += sum;
    }
  }

  const DenseTile<S>& tile_;
  const Problem& p_;
  const ScoreConstants<V> constants_;
  const int64_t padded_sources_;
  Matrix<S> src_, rows_;
  L *const dst_, *const term_;
  S *const src_above_, *const src_below_;  // exp(slope * (score_src - src_max_))
  S src_max_ = 0;
  bool is_factored_ = false;
};

}  // namespace fastgat::cpu::FASTGAT_ISA
