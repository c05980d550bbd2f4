// The table of one instruction set's kernels.
#include "cpu/simd/backward.h"
#include "cpu/simd/elementwise.h"

namespace fastgat::cpu::FASTGAT_ISA {

AttentionKernels plain_attention(const Problem&);

static AttentionKernels attention(const Problem& p, Method method) {
  if (method == Method::kPlain) return plain_attention(p);
  return with_dtype(p.dtype, [&](auto stored) {
    using T = decltype(stored);
    AttentionKernels k{};
    k.forward = {forward_tile<T>, forward_merge<T>};
    if constexpr (!std::is_same_v<T, double>) k.dots = {dots_tile<T>, nullptr};
    k.deltas = {deltas_tile<T>, deltas_merge<Sum<T>>};
    k.edges = {edges_tile<T>, gradients_merge<T, false>};
    k.sources = {sources_tile<T>, gradients_merge<T, true>};
    return k;
  });
}

static Pass weights(DType dtype) {
  return with_dtype(dtype, [](auto stored) { return Pass{weights_tile<decltype(stored)>, nullptr}; });
}

GatherKernels gather_kernels(const Gather&);
DenseKernels dense(const Problem& p, bool is_backward);

extern const Kernels kKernels = {kNarrowBytes,  attention, weights,    dense,
                                 drop_elements, pack_row,  count_bits, gather_kernels};

}  // namespace fastgat::cpu::FASTGAT_ISA
