// The table of one instruction set's kernels.
#include "cpu/simd/backward.h"
#include "cpu/simd/elementwise.h"

namespace fastgat::cpu::FASTGAT_ISA {
namespace {

template <class T, bool kPlain>
constexpr TileKernel dots_kernel() {
  if constexpr (kPlain) return dots_tile<T>;
  return nullptr;
}

template <class T, bool kPlain>
constexpr AttentionKernels kAttention = {
    {forward_tile<T, kPlain>, forward_merge<T>}, {weights_tile<T>, nullptr},
    {dots_kernel<T, kPlain>(), nullptr},         {deltas_tile<T, kPlain>, deltas_merge<Sum<T>>},
    {edges_tile<T>, gradients_merge<T, false>},  {sources_tile<T, kPlain>, gradients_merge<T, true>},
};

AttentionKernels attention(const Problem& p, const Gradients& grads) {
  return with_dtype(p.dtype, [&](auto stored) {
    using T = decltype(stored);
    constexpr bool kHasPlain = !std::is_same_v<T, double>;
    return is_plain(p, grads) ? kAttention<T, kHasPlain> : kAttention<T, false>;
  });
}

}  // namespace

GatherKernels gather_kernels(const Gather&);
DenseKernels dense(const Problem& p, bool is_backward);

extern const Kernels kKernels = {kNarrowBytes, attention,  dense,         drop_elements,
                                 pack_row,     count_bits, gather_kernels};

}  // namespace fastgat::cpu::FASTGAT_ISA
