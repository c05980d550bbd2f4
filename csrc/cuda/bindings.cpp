// The module fastgat._cuda. It takes addresses, so it does not depend on torch's version, and it calls CUDA
// only when asked, so it imports without a driver.
#include "common/bindings.h"

#include "cuda/check.h"
#include "cuda/kernels.h"

namespace py = pybind11;

namespace fastgat::cuda {
namespace {

int64_t attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the CUDA device");
  return value;
}

// (device, stream, a function from a number of bytes to an address). Python restores the current device.
Context enter(Item item) {
  const int device = item[0].integer();
  // This module's runtime is its own, and on a new thread it has no context yet.
  check(cudaSetDevice(device), "select the CUDA device");
  const auto scratch = [allocate = item[2].object](int64_t bytes) {
    py::gil_scoped_acquire acquire;
    return Item{allocate(bytes)}.address<void>();
  };
  return {item[1].address<void>(), attribute(cudaDevAttrMaxGridDimX, device),
          attribute(cudaDevAttrMaxGridDimY, device), scratch};
}

void bind_attention(py::module_& m) {
  // The GIL is released because a launch waits when the stream's queue is full.
  const auto bind_result = [&](const char* name, auto run, int64_t axes) {
    m.def(name, [=](py::handle place, py::handle problem, py::handle result) {
      const Context context = enter({place});
      const Problem p = read_problem({problem});
      const View view = read_view({result}, axes);
      py::gil_scoped_release release;
      run(context, p, view);
    });
  };
  bind_result("forward", forward, 3);
  bind_result("weights", weights, 2);
  m.def("backward", [](py::handle place, py::handle problem, py::handle gradients) {
    const Context context = enter({place});
    const Problem p = read_problem({problem});
    const Gradients grads = read_gradients({gradients}, p.is_v2());
    py::gil_scoped_release release;
    backward_sources(context, p, grads, backward_targets(context, p, grads));
  });
}

void bind_aggregate(py::module_& m) {
  m.def("gather", [](py::handle place, py::handle call, py::handle out, py::handle winner) {
    const Context context = enter({place});
    const Gather g = read_gather({call});
    const View out_view = read_view({out}, 2), winner_view = read_view({winner}, 2);
    py::gil_scoped_release release;
    gather(context, g, out_view, winner_view);
  });
  m.def("edge_dots", [](py::handle place, py::handle call, py::handle own, py::handle dots) {
    const Context context = enter({place});
    const Gather g = read_gather({call});
    const View own_view = read_view({own}, 2), dots_view = read_column({dots});
    py::gil_scoped_release release;
    edge_dots(context, g, own_view, dots_view);
  });
}

}  // namespace
}  // namespace fastgat::cuda

PYBIND11_MODULE(_cuda, m) {
  using namespace fastgat::cuda;
  // In CMake's notation, with spaces between. Versions are 1000 * major + 10 * minor.
  m.attr("architectures") = FASTGAT_ARCHITECTURES;
  m.attr("runtime_version") = CUDART_VERSION;
  m.def("driver_version", [] {
    int version = 0;
    check(cudaDriverGetVersion(&version), "query the CUDA driver");
    return version;
  });
  bind_attention(m);
  bind_aggregate(m);
}
