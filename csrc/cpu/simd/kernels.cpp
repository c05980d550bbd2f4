// The table of one instruction set's kernels.
#include "cpu/simd/backward.h"
#include "cpu/simd/elementwise.h"

namespace fastgat::cpu::FASTGAT_ISA {
namespace {

template <class T, Kind kKind>
AttentionKernels passes() {
  AttentionKernels k{};
  k.forward = {forward_tile<T, kKind>, forward_merge<T>};
  k.weights = {weights_tile<T>, nullptr};
  if constexpr (kKind == Kind::kPlain) k.dots = {dots_tile<T>, nullptr};
  k.deltas = {deltas_tile<T, kKind>, deltas_merge<Sum<T>, kKind>};
  k.edges = {edges_tile<T>, gradients_merge<T, false>};
  k.sources = {sources_tile<T, kKind>, gradients_merge<T, true>};
  return k;
}

// The rarer the dtype, the fewer kinds have code of their own.
AttentionKernels attention(const Problem& p, const Gradients& grads) {
  const Kind kind = kind_of(p, grads);
  return with_dtype(p.dtype, [&](auto stored) {
    using T = decltype(stored);
    if constexpr (std::is_same_v<T, float>) {
      if (kind == Kind::kOneHead) return passes<T, Kind::kOneHead>();
    }
    if constexpr (!std::is_same_v<T, double>) {
      if (kind != Kind::kGeneral) return passes<T, Kind::kPlain>();
    }
    return passes<T, Kind::kGeneral>();
  });
}

}  // namespace

GatherKernels gather_kernels(const Gather&);
DenseKernels dense(const Problem& p, bool is_backward);

extern const Kernels kKernels = {kNarrowBytes, attention,  dense,         drop_elements,
                                 pack_row,     count_bits, gather_kernels};

}  // namespace fastgat::cpu::FASTGAT_ISA
