// Gradients, in a pass over targets (targets.h) and one over sources (sources.h), so that each row has one
// writer. With P the recomputed softmax and k the product of dropout's factor and edge_weight:
//
//   g_ij = k_ij (<d_out_i, value_j> + d_attention_ij)    delta_i = sum_j P_ij g_ij
//   d_e_ij = P_ij (g_ij - delta_i)                       d_value_j = sum_i P_ij k_ij d_out_i
#pragma once

#include "cpu/simd/sparse/pack.h"

namespace fastgat::cpu::FASTGAT_ISA {

// All that a source needs of a target. Where the g of a row are alike, or one edge has most of the weight,
// g - delta is as small as delta's rounding. So `rest` holds what that rounding lost.
template <class V>
struct Target {
  V score, shift, inverse_sum, delta, rest;
};
static_assert(sizeof(Target<float>) == kTargetFields * sizeof(float));

// The records of one sample and vector of heads, one for each target.
template <class S, class N>
FASTGAT_INLINE Target<N>* targets_of(const Job& job, int64_t sample, int64_t first_head) {
  const int64_t block = (sample * job.pitch + first_head) / kLanes<Narrow<S>>;
  return static_cast<Target<N>*>(job.targets) + block * job.problem.by_dst.count;
}

}  // namespace fastgat::cpu::FASTGAT_ISA
