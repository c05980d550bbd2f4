// Reads the tuples of fastgat/backends/native.py. Items are borrowed, which keeps a small call cheap.
#pragma once

#include <pybind11/pybind11.h>

#include "common/gather.h"
#include "common/problem.h"

namespace fastgat {

// One item of a tuple or list, at any depth.
struct Item {
  pybind11::handle object;

  int64_t size() const {
    if (!PyTuple_Check(object.ptr()) && !PyList_Check(object.ptr())) {
      throw pybind11::type_error("expected a tuple or a list");
    }
    return PySequence_Fast_GET_SIZE(object.ptr());
  }
  Item operator[](int64_t i) const {
    if (i < 0 || i >= size()) throw pybind11::index_error("the tuple is too short");
    return {PySequence_Fast_GET_ITEM(object.ptr(), i)};
  }
  bool is_none() const { return object.is_none(); }
  int64_t integer() const { return object.cast<int64_t>(); }
  double real() const { return object.cast<double>(); }
  template <class T>
  T* address() const {
    return reinterpret_cast<T*>(object.cast<uintptr_t>());
  }
};

// (address, strides) of a tensor with `axes` axes, and perhaps a batch axis in front.
inline View read_view(Item item, int64_t axes) {
  if (item.is_none()) return {};
  const Item strides = item[1];
  const int64_t first = strides.size() - axes;
  return {item[0].address<void>(), first ? strides[0].integer() : 0, strides[first].integer(),
          strides[first + 1].integer()};
}

inline Inputs read_inputs(Item views, bool is_v2) {
  const int64_t axes = is_v2 ? 3 : 2;
  return {read_view(views[0], 3), read_view(views[1], axes), read_view(views[2], axes),
          read_view(views[3], 2), read_view(views[4], axes), read_view(views[5], 2),
          read_view(views[6], 2)};
}

inline DropoutRule read_dropout(Item item) {
  if (item.is_none()) return {};
  return {item[0].address<int64_t>(), uint32_t(item[1].integer()), item[2].real()};
}

inline Problem read_problem(Item item) {
  const Item sizes = item[0], graph = item[1];
  const auto rows = [&](int first, int64_t count) {
    return Rows{graph[first].address<int32_t>(), graph[first + 1].address<int32_t>(),
                graph[first + 2].address<int32_t>(), count};
  };
  Problem p;
  p.dtype = DType(sizes[0].integer());
  p.batch = sizes[1].integer();
  p.by_src = rows(3, sizes[2].integer());
  p.by_dst = rows(0, sizes[3].integer());
  p.num_edges = sizes[4].integer();
  p.heads = sizes[5].integer();
  p.width = sizes[6].integer();
  p.channels = sizes[7].integer();
  p.is_dense = sizes[8].integer();
  p.in = read_inputs(item[2], p.is_v2());
  p.stats = read_view(item[3], 3);
  p.slope_above = item[4][0].real();
  p.slope_below = item[4][1].real();
  p.dropout = read_dropout(item[5]);
  return p;
}

inline Gradients read_gradients(Item item, bool is_v2) {
  return {read_view(item[0], 3), read_view(item[1], 2), read_inputs(item[2], is_v2)};
}

// As read_view, for a tensor with one number for each edge or node.
inline View read_column(Item item) {
  if (item.is_none()) return {};
  const Item strides = item[1];
  const int64_t first = strides.size() - 1;
  return {item[0].address<void>(), first ? strides[0].integer() : 0, strides[first].integer(), 0};
}

inline Gather read_gather(Item item) {
  const Item sizes = item[0], rows = item[1], views = item[2];
  Gather g;
  g.dtype = DType(sizes[0].integer());
  g.reduce = Reduce(sizes[1].integer());
  g.batch = sizes[2].integer();
  g.rows = {rows[0].address<int32_t>(), rows[1].address<int32_t>(), rows[2].address<int32_t>(),
            sizes[3].integer()};
  g.num_edges = sizes[4].integer();
  g.width = sizes[5].integer();
  g.features = read_view(views[0], 2);
  g.weight = read_column(views[1]);
  g.scale = read_column(views[2]);
  g.chosen = read_view(views[3], 2);
  return g;
}

}  // namespace fastgat
