// Reads the tuples of fastgat/backends/cpu/layer.py.
#include "cpu/layer/bindings.h"

#include "common/bindings.h"
#include "cpu/layer/layer.h"
#include "cpu/products.h"

namespace fastgat::cpu::layer {
namespace {

LayerAddresses read_addresses(Item tensors) {
  LayerAddresses addresses;
  for (size_t i = 0; i < addresses.size(); ++i)
    addresses[i] = tensors[i].is_none() ? nullptr : tensors[i].data<void>();
  return addresses;
}

// Reads a layer's options: all but its tensors and its graph.
Layer read_kind(Item kind, int64_t num_src, int64_t num_dst) {
  Layer layer{};
  Problem& p = layer.attention;
  p.dtype = DType(kind[0].integer()), p.score = kind[1].integer(), p.batch = 1;
  p.heads = kind[2].integer(), p.width = kind[3].integer();
  layer.in_src = kind[4].integer(), layer.in_dst = kind[5].integer(), layer.features = kind[6].integer();
  layer.averages = kind[7].integer();
  p.slope_above = kind[8].real(), p.slope_below = kind[9].real(), p.scale = kind[10].real();
  layer.on_edges = kind[11].integer();
  p.by_src.count = num_src, p.by_dst.count = num_dst;
  return layer;
}

// The result's `attention.num_edges` is -1 if the graph is an unsorted list with a bad id.
Layer read_layer(Item item) {
  const Item graph = item[2], edges = graph[4], rules = item[3];
  const int64_t num_src = graph[0].integer(), num_dst = graph[1].integer();
  Layer layer = read_kind(item[0], num_src, num_dst);
  Problem& p = layer.attention;
  layer.in = read_addresses(item[1]);
  layer.edges = {nullptr, 0, graph[2].integer(), num_src, num_dst, graph[3].integer() != 0};
  if (edges.size() == 2) {
    layer.edges.ids = edges[0].data<void>(), layer.edges.id_bytes = edges[1].integer();
    p.num_edges = count_edges(layer.edges);
  } else {
    p.by_dst = read_rows(edges[0], num_dst), p.by_src = read_rows(edges[1], num_src);
    p.num_edges = edges[0][2].elements(), p.is_dense = edges[3].integer();
    if (layer.edges.self_loops && layer.features) layer.origin = edges[2].data<int32_t>();
  }
  p.dropout = read_dropout(rules[0]), layer.value_dropout = read_dropout(rules[1]);
  layer.saving = Saving(item[4].integer());
  return layer;
}

template <class S>
void project(Item matrices, int64_t rows, int64_t inner, int64_t columns, int threads) {
  const auto read = [](Item tensor) {
    const View view = read_view(tensor, 2);
    return Matrix<S>{static_cast<S*>(view.data), view.row_stride, view.head_stride};
  };
  Product<S> product{{matrices[2].data<S>(), columns}, columns};
  product.plus(read(matrices[0]), read(matrices[1]), rows, inner);
  if (!matrices[3].is_none()) product.bias = matrices[3].data<S>();
  pybind11::gil_scoped_release release;
  multiply_all<S>({product}, threads);
}

}  // namespace

void bind(pybind11::module_& m) {
  namespace py = pybind11;
  m.def("layer_workspace", [](py::handle kind, py::handle presence, int64_t num_src, int64_t num_dst) {
    static char something;
    Layer layer = read_kind({kind}, num_src, num_dst);
    for (size_t i = 0; i < layer.in.size(); ++i)
      layer.in[i] = Item{presence}[i].integer() ? &something : nullptr;
    layer.saving = Saving::kNeeded;
    return workspace_size(layer);
  });
  // Returns the workspace, which `allocate(size)` makes, or None if nothing is saved, or False for a bad id.
  m.def("layer_forward",
        [](py::handle given, py::handle out, py::handle allocate, int threads) -> py::object {
          const Layer layer = read_layer({given});
          if (layer.attention.num_edges < 0) return py::bool_(false);
          const py::object workspace =
              layer.saving == Saving::kNothing ? py::none() : allocate(workspace_size(layer));
          void *memory = workspace.is_none() ? nullptr : Item{workspace}.data<void>(),
               *result = Item{out}.data<void>();
          {
            py::gil_scoped_release release;
            forward(layer, memory, result, threads);
          }
          return workspace;
        });
  m.def("layer_backward",
        [](py::handle given, py::handle workspace, py::handle d_out, py::handle grads, int threads) {
          Layer layer = read_layer({given});
          // A compiled forward saves only what is needed, and the rest of the workspace comes after that.
          if (Item{workspace}.elements() < workspace_size(layer)) layer.saving = Saving::kNeeded;
          const LayerAddresses addresses = read_addresses({grads});
          void *memory = Item{workspace}.data<void>(), *upstream = Item{d_out}.data<void>();
          py::gil_scoped_release release;
          backward(layer, memory, upstream, addresses, threads);
        });
  // (a, b, result, bias): result = a b + bias, with a contiguous result and bias.
  m.def("project",
        [](py::handle matrices, int64_t rows, int64_t inner, int64_t columns, bool is_double, int threads) {
          (is_double ? project<double> : project<float>)({matrices}, rows, inner, columns, threads);
        });
}

}  // namespace fastgat::cpu::layer
