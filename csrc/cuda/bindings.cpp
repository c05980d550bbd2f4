// The module fastgat._cuda. It takes addresses, so it does not depend on torch's version, and it calls CUDA
// only when asked, so it imports without a driver.
#include "common/bindings.h"

#include "cuda/check.h"
#include "cuda/graph.h"
#include "cuda/kernels.h"

namespace py = pybind11;

namespace fastgat::cuda {
namespace {

int64_t attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the CUDA device");
  return value;
}

// `place` is (device, stream, a workspace tensor or None). Runs `call` and returns 0 or, if the call needs a
// workspace and has none, launches nothing and returns its bytes. Python restores the current device.
template <class F>
int64_t run(py::handle place, F call) {
  const Item item{place};
  const int device = item[0].integer();
  // This module's runtime is its own, and on a new thread it has no context yet.
  check(cudaSetDevice(device), "select the CUDA device");
  Context context{item[1].address<void>(), attribute(cudaDevAttrMaxGridDimX, device),
                  attribute(cudaDevAttrMaxGridDimY, device)};
  call(context);
  if (context.most_taken) {
    if (item[2].is_none()) return context.most_taken;
    context.workspace = item[2].data<char>();
  }
  context.is_measuring = false, context.taken = 0;
  py::gil_scoped_release release;  // a launch waits when the stream's queue is full
  call(context);
  return 0;
}

// From `_mask` in fastgat/backends/cuda/launch.py.
Mask read_mask(Item item) {
  if (item.is_none()) return {};
  const Item words = item[0], is_level = item[1];
  return {words.is_none() ? nullptr : words.data<uint32_t>(),
          is_level.is_none() ? nullptr : is_level.data<uint8_t>(), item[2].integer(), item[3].integer(),
          item[4].integer() != 0};
}

// `call` is (problem, mask or None).
Attention read_attention(Item call, py::handle d_inputs = {}) {
  const Problem p = read_problem(call[0]);
  if (p.is_dense == call[1].is_none()) throw py::value_error("a dense graph must come as its mask");
  return {p, read_mask(call[1]), read_key(p, call[0], d_inputs)};
}

// `call` is (gather, mask or None, whether the mask's rows are to be the sources).
Aggregation read_aggregation(Item call) {
  return {read_gather(call[0]), !call[1].is_none(), read_mask(call[1]), call[2].integer() != 0};
}

void bind_attention(py::module_& m) {
  const auto bind_result = [&](const char* name, auto pass, int64_t axes) {
    m.def(name, [=](py::handle place, py::handle call, py::handle result) {
      const Attention given = read_attention({call});
      const View view = read_view({result}, axes);
      return run(place, [&](Context& context) { pass(context, with_key_by_feature(context, given), view); });
    });
  };
  bind_result("forward", forward, 3);
  bind_result("weights", weights, 2);
  m.def("backward",
        [](py::handle place, py::handle call, py::handle d_out, py::handle d_attention, py::handle d_inputs) {
          const Attention given = read_attention({call}, d_inputs);
          const Gradients grads =
              read_gradients({py::make_tuple(d_out, d_attention, d_inputs)}, given.problem.has_channels());
          return run(place, [&](Context& context) {
            const Attention ready = with_key_by_feature(context, given);
            backward_sources(context, ready, grads, backward_targets(context, ready, grads));
          });
        });
}

void bind_aggregate(py::module_& m) {
  m.def("gather", [](py::handle place, py::handle call, py::handle out, py::handle winner) {
    const Aggregation given = read_aggregation({call});
    const View out_view = read_view({out}, 2), winner_view = read_view({winner}, 2);
    return run(place, [&](Context& context) { gather(context, given, out_view, winner_view); });
  });
  m.def("edge_dots", [](py::handle place, py::handle call, py::handle own, py::handle dots) {
    const Aggregation given = read_aggregation({call});
    const View own_view = read_view({own}, 2), dots_view = read_column({dots});
    return run(place, [&](Context& context) { edge_dots(context, given, own_view, dots_view); });
  });
}

void bind_pack(py::module_& m) {
  // `numbers` are the fields of `Adjacency` after its address.
  m.def("pack",
        [](py::handle place, py::handle numbers, py::handle entries, py::handle words, py::handle is_level) {
          const auto field = [&](int i) { return Item{numbers}[i].integer(); };
          const Adjacency adj{Item{entries}.data<void>(),
                              field(0),
                              field(1),
                              field(2),
                              field(3),
                              field(4),
                              field(5),
                              field(6),
                              field(7)};
          const auto into = Item{words}.data<uint32_t>();
          const auto marks = is_level.is_none() ? nullptr : Item{is_level}.data<bool>();
          return run(place, [&](Context& context) { pack(context, adj, into, marks); });
        });
}

template <class T>
T* data_or_null(Item tensor) {
  return tensor.is_none() ? nullptr : tensor.data<T>();
}

EdgeSort read_edge_sort(Item work, py::handle ids) {
  const auto size = [&](int i) { return work[i].integer(); };
  const auto ints = [&](int i) { return data_or_null<int32_t>(work[i]); };
  const auto longs = [&](int i) { return data_or_null<int64_t>(work[i]); };
  const bool are_long = ids.attr("itemsize").cast<int>() == 8;
  return {size(0),  size(1),  size(2),   size(3), size(4),  size(5),   Item{ids}.data<void>(),
          are_long, ints(7),  ints(8),   ints(9), ints(10), longs(11), ints(12),
          ints(13), ints(14), longs(15), ints(16)};
}

void bind_edge_sort(py::module_& m) {
  m.def("make_keys", [](py::handle place, py::handle work, py::handle ids) {
    const EdgeSort given = read_edge_sort({work}, ids);
    return run(place, [&](Context& context) { make_keys(context, given); });
  });
  const auto bind_side = [&](const char* name, auto fill) {
    m.def(name, [=](py::handle place, py::handle work, py::handle ids, py::handle rows, int side) {
      const EdgeSort given = read_edge_sort({work}, ids);
      const auto array = [&](int i) { return data_or_null<int32_t>(Item{rows}[i]); };
      const SortedSide arrays{array(0), array(1), array(2), array(3), side};
      return run(place, [&](Context& context) { fill(context, given, arrays); });
    });
  };
  bind_side("fill_rows", fill_rows);
  bind_side("fill_plan", fill_plan);
}

}  // namespace
}  // namespace fastgat::cuda

PYBIND11_MODULE(_cuda, m) {
  using namespace fastgat::cuda;
  // In CMake's notation, with spaces between. Versions are 1000 * major + 10 * minor.
  m.attr("architectures") = FASTGAT_ARCHITECTURES;
  m.attr("runtime_version") = CUDART_VERSION;
  m.attr("options") =
      py::dict(py::arg("block") = FASTGAT_CUDA_BLOCK, py::arg("chunk") = FASTGAT_CUDA_CHUNK,
               py::arg("in_flight") = FASTGAT_CUDA_IN_FLIGHT, py::arg("registers") = FASTGAT_CUDA_REGISTERS);
  m.def("driver_version", [] {
    int version = 0;
    check(cudaDriverGetVersion(&version), "query the CUDA driver");
    return version;
  });
  bind_attention(m);
  bind_edge_sort(m);
  bind_aggregate(m);
  bind_pack(m);
}
