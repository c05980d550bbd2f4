// Sparse attention on the CPU.
#pragma once

#include "common/problem.h"

namespace fastgat::cpu {

// Whether forward on GAT's fast path should save two sums for each of the output's `features`, which spares
// backward one of its two passes over the edges.
bool is_worth_saving_sums(int64_t features, int64_t head_bytes, int64_t edges, int64_t targets);

// For tests, which cannot afford a call so large that backward keeps nothing. Returns the previous setting.
bool allow_keeping_edges(bool allowed);

// `is_additive` asks for GAT's fast path. fastgat/backends/cpu/sparse.py and the router say which calls it
// takes.
void forward(const Problem& problem, const View& out, bool is_additive, int threads);
void weights(const Problem& problem, const View& attention, int threads);
void backward(const Problem& problem, const Gradients& grads, bool is_additive, int threads);

}  // namespace fastgat::cpu
