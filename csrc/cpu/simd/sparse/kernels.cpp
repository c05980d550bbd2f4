// The general kernels, which take any call on a sparse graph.
#include "cpu/simd/sparse/kept_dots.h"
#include "cpu/simd/sparse/targets.h"

namespace fastgat::cpu::FASTGAT_ISA {

AttentionKernels general_attention(const Problem& p) {
  return with_dtype(p.dtype, [&](auto stored) {
    using T = decltype(stored);
    AttentionKernels k{};
    k.forward = {forward_tile<T>, forward_merge<T>};
    if constexpr (!std::is_same_v<T, double>) k.dots = {dots_tile<T>, nullptr};
    k.deltas = {deltas_tile<T>, deltas_merge<Sum<T>>};
    k.edges = {edges_tile<T>, gradients_merge<T, false>};
    k.sources = {sources_tile<T>, gradients_merge<T, true>};
    k.kept_sources = {kept_sources_tile<T>, gradients_merge<T, true>};
    return k;
  });
}

Pass attention_weights(DType dtype) {
  return with_dtype(dtype, [](auto stored) { return Pass{weights_tile<decltype(stored)>, nullptr}; });
}

}  // namespace fastgat::cpu::FASTGAT_ISA
