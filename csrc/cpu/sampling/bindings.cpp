// Arguments are contiguous CPU tensors that fastgat/sampling made and checked. Taking the objects rather
// than their addresses keeps them alive during a call.
#include "cpu/sampling/bindings.h"

#include "common/bindings.h"
#include "cpu/sampling/neighbors.h"
#include "cpu/sampling/reach.h"

namespace py = pybind11;

namespace fastgat::cpu::sampling {
namespace {

using Tensor = py::handle;

template <class T = int32_t>
T* data(Tensor tensor) {
  return tensor.is_none() ? nullptr : reinterpret_cast<T*>(tensor.attr("data_ptr")().cast<uintptr_t>());
}

int64_t size(Tensor tensor) { return tensor.attr("numel")().cast<int64_t>(); }

// Reads the arguments while it holds the GIL, and lets it go for the call.
template <class F, class... Arguments>
auto without_gil(F f, Arguments... arguments) {
  py::gil_scoped_release release;
  return f(arguments...);
}

Table read_table(py::handle table) {
  const auto field = [&](int i) { return Item{table}[i].object; };
  return {size(field(0)) - 1,     data(field(0)),         data(field(1)),       data(field(2)),
          data<double>(field(3)), data<double>(field(4)), data<Alias>(field(5))};
}

// (targets, fanout, replace)
Request read_request(Item item) {
  return {data(item[0].object), size(item[0].object), item[1].integer(), item[2].integer() != 0};
}

// (length, p, q, seed)
WalkRule read_rule(Item item) {
  return {item[0].integer(), item[1].real(), item[2].real(), uint64_t(item[3].integer())};
}

// (targets, per_target, limit, sizes, allocate)
Search read_search(Item item) {
  return {data(item[0].object), size(item[0].object), item[1].integer(),
          item[2].integer(),    data(item[3].object), item[4].is_none()};
}

// The tensors (source, value) of `allocate(total)`, filled, or None if the search kept nothing.
template <class Value>
py::object hand_over(Found<Value> found, Item request) {
  const Search search = read_search(request);
  if (search.only_sizes || found.total > search.limit) return py::none();
  const py::object tensors = request[4].object(found.total);
  const auto move_pieces = [&](int32_t* source, Value* value) {
    for (Piece<Value>& piece : found.pieces) {
      source = std::copy(piece.source.begin(), piece.source.end(), source);
      value = std::copy(piece.value.begin(), piece.value.end(), value);
      piece = {};
    }
  };
  without_gil(move_pieces, data(Item{tensors}[0].object), data<Value>(Item{tensors}[1].object));
  return tensors;
}

}  // namespace

void bind(py::module_& m) {
  m.def("build_alias", [](py::handle table, Tensor total, Tensor alias, int threads) {
    without_gil(build_alias, read_table(table), data<double>(total), data<Alias>(alias), threads);
  });
  m.def("transpose", [](py::handle table, Tensor ptr, Tensor neighbor, Tensor edge) {
    return without_gil(transpose, read_table(table), size(ptr) - 1, data(ptr), data(neighbor), data(edge));
  });
  m.def("count_sample", [](py::handle table, py::handle request, Tensor ptr) {
    return without_gil(count_sample, read_table(table), read_request({request}), data(ptr));
  });
  m.def("draw_sample", [](py::handle table, py::handle request, uint64_t seed, Tensor ptr, Tensor source,
                          Tensor origin, int threads) {
    without_gil(draw_sample, read_table(table), read_request({request}), seed, data(ptr), data(source),
                data(origin), threads);
  });
  m.def("relabel", [](Tensor targets, Tensor ptr, Tensor source, int64_t num_nodes, Tensor nodes) {
    return without_gil(relabel, data(targets), size(targets), data(ptr), data(source), num_nodes,
                       data(nodes));
  });
  m.def("random_walks", [](py::handle table, py::handle rule, Tensor starts, Tensor out, int threads) {
    without_gil(random_walks, read_table(table), read_rule({rule}), data(starts), size(starts),
                data<int64_t>(out), threads);
  });
  m.def("k_hop", [](py::handle table, py::handle search, int64_t hops, int threads) {
    return hand_over(without_gil(k_hop, read_table(table), read_search({search}), hops, threads), {search});
  });
  m.def("walk_diffusion",
        [](py::handle table, py::handle search, py::handle rule, int64_t walks, int threads) {
          return hand_over(without_gil(walk_diffusion, read_table(table), read_search({search}),
                                       read_rule({rule}), walks, threads),
                           {search});
        });
}

}  // namespace fastgat::cpu::sampling
