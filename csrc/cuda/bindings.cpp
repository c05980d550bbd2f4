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

void bind_attention(py::module_& m) {
  const auto bind_result = [&](const char* name, auto pass, int64_t axes) {
    m.def(name, [=](py::handle place, py::handle problem, py::handle result) {
      const Problem p = read_problem({problem});
      const View view = read_view({result}, axes);
      return run(place, [&](Context& context) { pass(context, p, view); });
    });
  };
  bind_result("forward", forward, 3);
  bind_result("weights", weights, 2);
  m.def("backward", [](py::handle place, py::handle problem, py::handle d_out, py::handle d_attention,
                       py::handle d_inputs) {
    const Problem p = read_problem({problem});
    const Gradients grads = read_gradients({py::make_tuple(d_out, d_attention, d_inputs)}, p.has_channels());
    return run(place, [&](Context& context) {
      backward_sources(context, p, grads, backward_targets(context, p, grads));
    });
  });
}

void bind_aggregate(py::module_& m) {
  m.def("gather", [](py::handle place, py::handle call, py::handle out, py::handle winner) {
    const Gather g = read_gather({call});
    const View out_view = read_view({out}, 2), winner_view = read_view({winner}, 2);
    return run(place, [&](Context& context) { gather(context, g, out_view, winner_view); });
  });
  m.def("edge_dots", [](py::handle place, py::handle call, py::handle own, py::handle dots) {
    const Gather g = read_gather({call});
    const View own_view = read_view({own}, 2), dots_view = read_column({dots});
    return run(place, [&](Context& context) { edge_dots(context, g, own_view, dots_view); });
  });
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
  bind_aggregate(m);
}
