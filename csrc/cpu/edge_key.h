// GATv2's edge_key, which takes an edge's features to its edge_term. See simd/sparse/edge_terms.h.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace fastgat::cpu {

// Holds the two layouts that the kernels multiply by.
class KeyLayouts {
 public:
  KeyLayouts(const Problem& p, const GivenKey& given)
      : given_(given), heads_(p.heads), channels_(p.channels), memory_(2 * size()) {
    with_dtype(p.dtype, [&](auto stored) {
      using S = Sum<decltype(stored)>;
      S *by_feature = reinterpret_cast<S*>(memory_.data()), *by_channel = by_feature + size();
      for_entries([&](int64_t at, int64_t column, int64_t f) {
        by_feature[f * heads_ * channels_ + column] = by_channel[column * given.features + f] =
            static_cast<S*>(given.data)[at];
      });
      key = {by_feature, by_channel, given.features, given.gradient != nullptr};
    });
  }

  int64_t size() const { return heads_ * channels_ * given_.features; }

  // Writes the caller's gradient, from one in the layout of `EdgeKey::by_feature`.
  template <class S>
  void set_gradient(const S* by_feature) const {
    for_entries([&](int64_t at, int64_t column, int64_t f) {
      static_cast<S*>(given_.gradient)[at] = by_feature[f * heads_ * channels_ + column];
    });
  }

  EdgeKey key;

 private:
  // Calls visit(place in the given tensor, padded channel among all heads', feature).
  template <class F>
  void for_entries(F visit) const {
    for (int64_t head = 0, at = 0; head < heads_; ++head) {
      for (int64_t c = 0; c < given_.channels; ++c) {
        for (int64_t f = 0; f < given_.features; ++f) visit(at++, head * channels_ + c, f);
      }
    }
  }

  GivenKey given_;
  int64_t heads_, channels_;
  std::vector<double> memory_;  // zeros, of either sum type
};

}  // namespace fastgat::cpu
