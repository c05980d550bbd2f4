// The table of one instruction set's kernels.
#include "cpu/simd/elementwise.h"
#include "cpu/simd/node_scores.h"
#include "cpu/simd/products.h"
#include "cpu/simd/row_passes.h"

namespace fastgat::cpu::FASTGAT_ISA {

AttentionKernels general_attention(const Problem&);
AttentionKernels additive_attention(const Problem&);
Pass attention_weights(DType);
DenseKernels dense(const Problem& p, bool is_backward);
GatherKernels gather_kernels(const Gather&);
program::Interpreter interpreter(bool is_double);

extern const Kernels kKernels = {
    kNarrowBytes, interpreter,   general_attention, additive_attention, attention_weights,
    dense,        drop_elements, pack_row,          count_bits,         gather_kernels,
    multiply,     scale_rows,    dot_rows,          node_scores,        elu};

}  // namespace fastgat::cpu::FASTGAT_ISA
