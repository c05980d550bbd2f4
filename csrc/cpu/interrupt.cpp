#include "cpu/interrupt.h"

#include <pybind11/pybind11.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <utility>

namespace py = pybind11;

namespace fastgat::cpu {
namespace {

using Clock = std::chrono::steady_clock;
// The time between two looks for signals. A look takes the GIL, for which the main thread may wait 5 ms while
// another Python thread runs.
constexpr auto kPause = std::chrono::milliseconds(200);

std::atomic<unsigned long> main_thread;
std::atomic<bool> is_stopping = false;
thread_local bool works_for_main = false;
// Only the main thread touches these.
Clock::time_point next_look;
std::exception_ptr raised;

void run_handlers() {
  const py::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() == 0) return;
  raised = std::make_exception_ptr(py::error_already_set());
  is_stopping = true;
}

}  // namespace

void watch_signals() {
  main_thread = py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  const py::module_ os = py::module_::import("os");
  if (!py::hasattr(os, "register_at_fork")) return;
  // In a child, the thread that forked is the main one.
  const py::cpp_function adopt([] { main_thread = PyThread_get_thread_ident(), is_stopping = false; });
  os.attr("register_at_fork")(py::arg("after_in_child") = adopt);
}

bool is_main_thread() { return PyThread_get_thread_ident() == main_thread; }

void work_for_main_thread(bool is_for_main) { works_for_main = is_for_main; }

bool is_interrupted() {
  if (!is_main_thread()) return works_for_main && is_stopping;
  if (!is_stopping && Clock::now() >= next_look) {
    run_handlers();
    next_look = Clock::now() + kPause;
  }
  return is_stopping;
}

void throw_if_interrupted() {
  if (!is_stopping || !is_main_thread()) return;
  is_stopping = false;
  std::rethrow_exception(std::exchange(raised, nullptr));
}

}  // namespace fastgat::cpu
