// The gradients of edge terms, in the pass over sources. They need <d_out_i, value_j> of each edge, which is
// cheap right after the sums, while the tile's rows of d_out are in a cache. sparse/backward.h has the
// formulas.
#pragma once

#include "cpu/simd/additive/dots.h"
#include "cpu/simd/additive/weights.h"

namespace fastgat::cpu::FASTGAT_ISA::additive {

// Fills `dots` with <d_out, value> for each edge and head. Edges share one reduction as far as their heads
// fill a vector, so it may write past a row's last edge.
template <class T, int kPitch>
__attribute__((noinline)) void find_edge_dots(const Tile tile, const Strided<const T> value,
                                              const Strided<const T> d_out, int64_t heads, int64_t width,
                                              float* dots) {
  constexpr int kEdges = kLanes<N> / kPitch;
  for (int64_t r = 0; r < tile.rows; ++r) {
    for (int64_t e = tile.begin(r), end = tile.end(r); e < end; e += kEdges) {
      const T* rows[kEdges];
      unroll<kEdges>([&](auto i)
                         FASTGAT_LAMBDA { rows[i] = d_out[tile.neighbor[std::min(e + i, end - 1)]]; });
      store(dots + e * kPitch, dots_with_each<kPitch>(value[r], rows, heads, width));
    }
  }
  store(dots + tile.begin(tile.rows) * kPitch, V{});
}

// Turns `dots` and the tile's `TermFactors` into the gradients, in their places, and writes those out.
template <int kPitch>
__attribute__((noinline)) void pass_to_terms(const Job& job, const Heads<float, kPitch>& heads,
                                             const Scratch& scratch, float* dots) {
  for_kept(job, heads, scratch,
           [=](int64_t at, V kept) FASTGAT_LAMBDA { store(dots + at, load<V>(dots + at) * kept); });
  const TermFactors factors(scratch);
  const float* weight = Terms(job, scratch).weight;
  float *d_weight = dots, *d_bias = factors.delta, *d_score = factors.slope;
  for (int64_t at = 0, end = heads.tile.begin(heads.tile.rows) * kPitch; at < end; at += kLanes<V>) {
    const V softmax = load<V>(factors.softmax + at), dot = load<V>(dots + at);
    const V g = weight ? dot * load<V>(weight + at) : dot;
    const V d_e = softmax >= kWhole ? V{} : softmax * (g - load<V>(factors.delta + at));
    store(d_weight + at, softmax * dot), store(d_bias + at, d_e);
    store(d_score + at, d_e * load<V>(factors.slope + at));
  }
  const Inputs& grads = job.grads.in;
  if (grads.edge_term) copy_out(heads, d_score, grads.edge_term);
  if (grads.edge_bias) copy_out(heads, d_bias, grads.edge_bias);
  if (grads.edge_weight) copy_out(heads, d_weight, grads.edge_weight);
}

}  // namespace fastgat::cpu::FASTGAT_ISA::additive
