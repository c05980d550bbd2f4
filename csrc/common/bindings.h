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

  // Of a tensor. The names are made once, and never freed because Python may be gone by then.
  template <class T>
  T* data() const {
    static PyObject* const name = PyUnicode_InternFromString("data_ptr");
    return Item{call(name)}.address<T>();
  }
  int64_t elements() const {
    static PyObject* const name = PyUnicode_InternFromString("numel");
    return Item{call(name)}.integer();
  }
  pybind11::object strides() const {
    static PyObject* const name = PyUnicode_InternFromString("stride");
    return call(name);
  }

 private:
  pybind11::object call(PyObject* method) const {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method);
    if (!result) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(result);
  }
};

// A tensor with `axes` axes, and perhaps a batch axis in front.
inline View read_view(Item item, int64_t axes) {
  if (item.is_none()) return {};
  const pybind11::object held = item.strides();
  const Item strides{held};
  const int64_t first = strides.size() - axes;
  return {item.data<void>(), first ? strides[0].integer() : 0, strides[first].integer(),
          strides[first + 1].integer()};
}

inline Inputs read_inputs(Item views, bool has_channels) {
  const int64_t axes = has_channels ? 3 : 2;
  return {read_view(views[0], 3), read_view(views[1], axes), read_view(views[2], axes),
          read_view(views[3], 2), read_view(views[4], axes), read_view(views[5], 2),
          read_view(views[6], 2), read_view(views[7], 2)};
}

inline Projected read_projected(Item views) {
  if (views.is_none()) return {};
  const int64_t features = views[0].object.attr("size")(-1).cast<int64_t>();
  return {read_view(views[0], 3), read_view(views[1], 3), read_view(views[2], 3), read_view(views[3], 3),
          features};
}

inline DropoutRule read_dropout(Item item) {
  if (item.is_none()) return {};
  return {item[0].address<int64_t>(), uint32_t(item[1].integer()), item[2].real()};
}

inline Rows read_rows(Item rows, int64_t count) {
  Rows result{rows[0].data<int32_t>(), rows[1].data<int32_t>(), rows[2].data<int32_t>(), count};
  if (const int64_t entries = rows[3].is_none() ? 0 : rows[3].elements() / 4) {
    if (entries < count) throw pybind11::value_error("the graph's plan is not for its rows");
    result.plan = rows[3].data<int32_t>(), result.chunks = entries - count;
  }
  return result;
}

inline Problem read_problem(Item item) {
  const Item shape = item[1], graph = item[4], options = item[7];
  const int64_t first = shape.size() - 3, num_src = shape[first].integer(), num_dst = item[2].integer();
  Problem p{DType(item[0].integer())};
  p.batch = first ? shape[0].integer() : 1;
  p.heads = shape[first + 1].integer();
  p.width = shape[first + 2].integer();
  p.channels = item[3].integer();
  p.by_dst.count = num_dst, p.by_src.count = num_src;
  if (!graph.is_none()) {
    p.by_dst = read_rows(graph[0], num_dst), p.by_src = read_rows(graph[1], num_src);
    p.num_edges = graph[0][2].elements();
  }
  p.in = read_inputs(item[5], p.has_channels());
  p.stats = read_view(item[6], 3);
  p.sums = read_view(item[9], 3);
  p.score = item[10].integer();
  p.projected = read_projected(item[11]);
  p.scale = options[7].real();
  p.slope_above = options[0].real();
  p.slope_below = options[1].real();
  p.is_dense = options[3].integer();
  p.dropout = read_dropout(item[8]);
  return p;
}

// GATv2's edge_key from a problem's inputs, and its gradient if `d_inputs` is given. It is empty for the dot
// product, whose edge_key comes as `Projected`.
inline GivenKey read_key(const Problem& p, Item problem, pybind11::handle d_inputs = {}) {
  constexpr int kInputs = 5, kEdgeKey = 8;
  const Item key = problem[kInputs][kEdgeKey];
  if (key.is_none() || p.projected.features) return {};
  const pybind11::object shape = key.object.attr("shape");
  const Item gradient = d_inputs ? Item{d_inputs}[kEdgeKey] : Item{pybind11::none()};
  return {key.data<void>(), gradient.is_none() ? nullptr : gradient.data<void>(), Item{shape}[1].integer(),
          Item{shape}[2].integer()};
}

inline Gradients read_gradients(Item item, bool has_channels) {
  return {read_view(item[0], 3), read_view(item[1], 2), read_inputs(item[2], has_channels)};
}

// As read_view, for a tensor with one number for each edge or node.
inline View read_column(Item item) {
  if (item.is_none()) return {};
  const pybind11::object held = item.strides();
  const Item strides{held};
  const int64_t first = strides.size() - 1;
  return {item.data<void>(), first ? strides[0].integer() : 0, strides[first].integer(), 0};
}

inline Gather read_gather(Item item) {
  const Item sizes = item[0], rows = item[1], views = item[2];
  Gather g;
  g.dtype = DType(sizes[0].integer());
  g.reduce = Reduce(sizes[1].integer());
  g.batch = sizes[2].integer();
  g.rows.count = sizes[3].integer();
  if (!rows.is_none()) g.rows = read_rows(rows, g.rows.count);
  g.num_edges = sizes[4].integer();
  g.width = sizes[5].integer();
  g.features = read_view(views[0], 2);
  g.weight = read_column(views[1]);
  g.scale = read_column(views[2]);
  g.chosen = read_view(views[3], 2);
  return g;
}

}  // namespace fastgat
