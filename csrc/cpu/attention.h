// Sparse attention on the CPU.
#pragma once

#include "cpu/edge_key.h"

namespace fastgat::cpu {

// The general kernels load whole vectors from inside a head, so narrower heads must be padded.
constexpr int64_t kMinWidth = 8;

// Whether GAT's fast path beats the general kernels on a sparse graph. Except in float64, it takes all heads
// narrower than kMinWidth, which spares their padding.
bool suits_fast_path(bool is_double, int64_t heads, int64_t width, int64_t edges, int64_t targets,
                     bool is_plain);

// Whether forward on GAT's fast path should save two sums for each of the output's `features`, which spares
// backward one of its two passes over the edges.
bool is_worth_saving_sums(int64_t features, int64_t head_bytes, int64_t edges, int64_t targets,
                          bool is_plain);

// Lets tests reach the backward that keeps nothing for each edge, which otherwise takes a huge call. Returns
// the previous setting.
bool allow_keeping_edges(bool allowed);

// `is_additive` asks for GAT's fast path. fastgat/backends/cpu/sparse.py and the router say which calls it
// takes.
void forward(const Problem& problem, const GivenKey& key, const View& out, bool is_additive, int threads);
void weights(const Problem& problem, const GivenKey& key, const View& attention, int threads);
void backward(const Problem& problem, const GivenKey& key, const Gradients& grads, bool is_additive,
              int threads);

}  // namespace fastgat::cpu
