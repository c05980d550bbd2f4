// The edge_term of a score with channels, for a tile and one vector of heads. The sweeps find it in scratch,
// in the sum type, and leave its gradient there. It is a copy of the call's, or edge_key times edge_attr.
#pragma once

#include "cpu/matrix.h"
#include "cpu/simd/products.h"
#include "cpu/simd/sparse/heads.h"

namespace fastgat::cpu::FASTGAT_ISA {

template <class T>
class EdgeTerms {
 public:
  using S = Sum<T>;

  FASTGAT_INLINE EdgeTerms(const Job& job, const Heads<S>& heads, const Scratch& scratch)
      : job_(job),
        heads_(heads),
        scratch_(scratch),
        edges_(heads.tile.begin(heads.tile.rows)),
        features_(job.key.features),
        offset_(heads.first * job.problem.channels),
        columns_(heads.count * job.problem.channels),
        row_(job.problem.heads * job.problem.channels),
        attr_(static_cast<S*>(scratch.edge_attr)) {}

  __attribute__((noinline)) void find() const {
    S* terms = static_cast<S*>(scratch_.edge_terms);
    if (!features_) {
      return for_rows<T>(job_.problem.in.edge_term, offset_, columns_, [&](int64_t e, T* row) FASTGAT_LAMBDA {
        copy(row, terms + e * columns_, columns_);
      });
    }
    for_rows<S>(job_.problem.in.edge_attr, 0, features_,
                [&](int64_t e, S* row) FASTGAT_LAMBDA { copy(row, attr_ + e * features_, features_); });
    multiply({attr_, features_, 1}, {static_cast<S*>(job_.key.by_feature) + offset_, row_, 1},
             {terms, columns_, 1}, edges_, features_, columns_, false);
  }

  // In a tile of targets, after `find` and the sweep for the gradients.
  __attribute__((noinline)) void pass_back() const {
    S* d_terms = static_cast<S*>(scratch_.d_edge_terms);
    const Inputs& grads = job_.grads.in;
    if (grads.edge_term) {
      for_rows<T>(grads.edge_term, offset_, columns_,
                  [&](int64_t e, T* row) FASTGAT_LAMBDA { copy(d_terms + e * columns_, row, columns_); });
    }
    if (job_.key.has_gradient) {
      S* d_key = static_cast<S*>(scratch_.d_att) + row_ + offset_;
      multiply({attr_, 1, features_}, {d_terms, columns_, 1}, {d_key, row_, 1}, features_, edges_, columns_,
               true);
    }
    if (!grads.edge_attr) return;
    multiply({d_terms, columns_, 1},
             {static_cast<S*>(job_.key.by_channel) + offset_ * features_, features_, 1},
             {attr_, features_, 1}, edges_, columns_, features_, false);
    // A tile's vectors of heads take turns in one thread, so the later ones add to what the first wrote.
    for_rows<S>(grads.edge_attr, 0, features_, [&](int64_t e, S* row) FASTGAT_LAMBDA {
      for (int64_t f = 0; f < features_; ++f) row[f] = attr_[e * features_ + f] + (offset_ ? row[f] : 0);
    });
  }

 private:
  static FASTGAT_INLINE void multiply(Matrix<S> a, Matrix<S> b, Matrix<S> c, int64_t rows, int64_t inner,
                                      int64_t columns, bool adds) {
    multiply_rows<S>({a, b, c, 1, inner, columns, false, adds}, 0, 0, rows);
  }

  template <class From, class To>
  static FASTGAT_INLINE void copy(const From* from, To* to, int64_t count) {
    using N = Narrow<S>;
    int64_t i = 0;
    for (; i + kLanes<N> <= count; i += kLanes<N>) store(to + i, load<N>(from + i));
    if (i < count) store_first(to + i, load_first<N>(from + i, count - i), count - i);
  }

  // Calls f(e, its row of `view` from `offset` on). The processor finds the end of a long row by itself.
  template <class U, class F>
  FASTGAT_INLINE void for_rows(const View view, int64_t offset, int64_t count, F f) const {
    const Heads<S> heads = heads_;
    const int64_t requested = std::min<int64_t>(count, 256 / sizeof(U));
    for (int64_t r = 0; r < heads.tile.rows; ++r) {
      for (int64_t e = heads.tile.begin(r); e < heads.tile.end(r); ++e) {
        const U* ahead = view.row<U>(heads.tile.sample, heads.upcoming_id(r, e)) + offset;
        for (int64_t at = 0; at < requested; at += 64 / sizeof(U)) __builtin_prefetch(ahead + at);
        f(e, view.row<U>(heads.tile.sample, heads.edge_id(r, e)) + offset);
      }
    }
  }

  const Job& job_;
  const Heads<S>& heads_;
  const Scratch& scratch_;
  const int64_t edges_, features_;
  const int64_t offset_, columns_, row_;  // these heads' channels, among those of all heads
  S* const attr_;
};

}  // namespace fastgat::cpu::FASTGAT_ISA
