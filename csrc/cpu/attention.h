// Sparse attention on the CPU.
#pragma once

#include "common/problem.h"

namespace fastgat::cpu {

// The plain kernels take up to this many features in 8 heads. A wider row costs far more than its scores.
constexpr int64_t kMaxPlainRow = 256;

// Whether their forward should save two sums for each of the output's `features`, which spares backward one
// of its two passes over the edges.
bool is_worth_saving_sums(int64_t features, int64_t head_bytes, int64_t edges, int64_t targets);

// `sums` may be absent. It is `Job::sums`.
void forward(const Problem& problem, const View& out, const View& sums, int threads);
void weights(const Problem& problem, const View& attention, int threads);
void backward(const Problem& problem, const Gradients& grads, const View& sums, int threads);

}  // namespace fastgat::cpu
