// A whole attention layer in one call, from its input features to its output. `LayerInputs` and `LayerSpec`
// in fastgat/backends/layer.py say what each part means, and fastgat/ops/layer_steps.py is the reference.
#pragma once

#include <array>

#include "common/problem.h"
#include "cpu/graph.h"

namespace fastgat::cpu {

template <class S>
struct Projection {
  S *weight, *bias, *rows;  // `rows` stands in place of the other two

  explicit operator bool() const { return weight || rows; }
};

// Contiguous tensors of one sum type, or their gradients. Null stands for one that is absent or not wanted.
template <class S>
struct LayerTensors {
  S *x_src, *x_dst;
  Projection<S> value, key, query, skip;
  S *att, *att_dst, *att_edge, *edge_attr, *edge_matrix, *gate, *bias;
};
using LayerAddresses = std::array<void*, sizeof(LayerTensors<float>) / sizeof(void*)>;

// As `Saving` in fastgat/backends/interface.py.
enum class Saving { kNothing, kNeeded, kAll };

struct Layer {
  Problem attention;      // its dtype, score, sizes, constants and dropout, and the graph if that is sorted
  EdgeList edges;         // with ids, a graph for the call to sort. `count` is always set
  const int32_t* origin;  // of a sorted graph whose loops were replaced for this call
  int64_t in_src, in_dst, features;  // the widths of x_src, x_dst and edge_attr
  bool averages;
  bool on_edges;  // whether the dot product's edge_matrix is applied on the edges. Never with `kNeeded`
  Saving saving;
  DropoutRule value_dropout;
  LayerAddresses in;
};

// How many numbers forward leaves for backward. With `kNeeded` that is a * num_src + b * num_dst, so compiled
// code can find it for symbolic counts.
int64_t workspace_size(const Layer& layer);

// `workspace` is null with `kNothing`.
void forward(const Layer& layer, void* workspace, void* out, int threads);
void backward(const Layer& layer, void* workspace, void* d_out, const LayerAddresses& grads, int threads);

}  // namespace fastgat::cpu
