// The table of one instruction set's kernels.
#include "cpu/simd/backward.h"
#include "cpu/simd/elementwise.h"

namespace fastgat::cpu::FASTGAT_ISA {
namespace {

template <class T, bool kPlain>
constexpr AttentionKernels kAttention = {
    {forward_tile<T, kPlain>, forward_merge<T>},
    {weights_tile<T>, nullptr},
    {targets_tile<T, false, true>, deltas_merge<Sum<T>>},
    {targets_tile<T, kPlain, false>, gradients_merge<T, false>},
    {sources_tile<T, kPlain>, gradients_merge<T, true>},
};

AttentionKernels attention(const Problem& p) {
  return with_dtype(p.dtype, [&](auto stored) {
    using T = decltype(stored);
    constexpr bool kHasPlain = !std::is_same_v<T, double>;
    return is_plain<Sum<T>>(p) ? kAttention<T, kHasPlain> : kAttention<T, false>;
  });
}

}  // namespace

GatherKernels gather_kernels(const Gather&);
DenseKernels dense(const Problem& p, bool is_backward);

extern const Kernels kKernels = {kNarrowBytes, attention,  dense,         drop_elements,
                                 pack_row,     count_bits, gather_kernels};

}  // namespace fastgat::cpu::FASTGAT_ISA
