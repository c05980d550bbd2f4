// A GAT layer after its projection, in one call: the scores of nodes and edges, attention, the mean over
// heads and the bias. fastgat/ops/projected_attention.py has the reference.
#pragma once

#include "common/problem.h"

namespace fastgat::cpu {

// Contiguous tensors of one sum type, or their gradients. The last four may be absent.
struct LayerTensors {
  void *value, *att_src, *att_dst;           // [N, H, D], and [H, D] twice
  void* bias;                                // [H, D], or [D] for the mean
  void *edge_attr, *edge_matrix, *att_edge;  // [given edges, F], [H, D, F] and [H, D]
};

struct Layer {
  Problem attention;      // its sizes, graph, slopes and dropout. In float64, heads are at least 8 wide
  const int32_t* origin;  // null unless the graph's loops were replaced. A new one gets its node's mean
  int64_t given_edges, features;
  bool averages, saves;  // whether the heads are averaged, and whether backward will follow
  LayerTensors in;
};

// The numbers that forward works in, and leaves for backward.
int64_t workspace_size(const Layer& layer);

void forward(const Layer& layer, void* workspace, void* out, int threads);
// Fills the gradient of each given tensor, but that of edge_attr only if it is present.
void backward(const Layer& layer, void* workspace, void* d_out, const LayerTensors& grads, int threads);

}  // namespace fastgat::cpu
