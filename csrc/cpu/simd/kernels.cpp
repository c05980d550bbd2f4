// The table of one instruction set's kernels.
#include "cpu/simd/elementwise.h"
#include "cpu/simd/node_scores.h"
#include "cpu/simd/products.h"

namespace fastgat::cpu::FASTGAT_ISA {

template void multiply_rows<float>(Products, int64_t, int64_t, int64_t);
template void multiply_rows<double>(Products, int64_t, int64_t, int64_t);

AttentionKernels general_attention(const Problem&);
AttentionKernels additive_attention(const Problem&);
Pass attention_weights(DType);
DenseKernels dense(const Problem& p, bool is_backward);
GatherKernels gather_kernels(const Gather&);

extern const Kernels kKernels = {kNarrowBytes,   general_attention, additive_attention, attention_weights,
                                 dense,          drop_elements,     pack_row,           count_bits,
                                 gather_kernels, multiply,          node_scores,        elu};

}  // namespace fastgat::cpu::FASTGAT_ISA
