// The module fastgat._cpu. It takes addresses, so it does not depend on torch's version.
#include "common/bindings.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "cpu/aggregate.h"
#include "cpu/attention.h"
#include "cpu/buffer.h"
#include "cpu/dense.h"
#include "cpu/features.h"
#include "cpu/graph.h"
#include "cpu/isa.h"
#include "cpu/layer/bindings.h"
#include "cpu/program/bindings.h"
#include "cpu/sampling/bindings.h"
#include "cpu/team.h"
#include "cpu/threads.h"

namespace py = pybind11;

namespace fastgat::cpu {
namespace {

// Elementwise work is shared out in pieces of this many bytes or elements. It is a power of two, so that no
// piece crosses a multiple of 2^32, as `drop_elements` requires.
constexpr int64_t kGrain = 1 << 16;

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// Whether any of `count` little-endian elements of 2, 4 or 8 bytes is negative. Bytes count as unsigned.
bool has_sign_bit(const char* elements, int64_t size, int64_t count) {
  if (size == 1) return false;
  const int64_t bytes = size * count, whole = bytes / 8 * 8;
  uint64_t all = 0;
  std::memcpy(&all, elements + whole, bytes - whole);
  for (int64_t i = 0; i < whole; i += 8) {
    uint64_t word;
    std::memcpy(&word, elements + i, 8);
    all |= word;
  }
  return all & (size == 2 ? 0x8000800080008000 : size == 4 ? 0x8000000080000000 : 0x8000000000000000);
}

void bind_attention(py::module_& m) {
  m.def("suits_fast_path", suits_fast_path);
  m.def("is_worth_saving_sums", is_worth_saving_sums);
  m.def("allow_keeping_edges", allow_keeping_edges);
  m.def("forward", [](py::handle problem, py::handle out, bool is_additive, int threads) {
    const Problem p = read_problem({problem});
    const View out_view = read_view({out}, 3);
    const GivenKey key = read_key(p, {problem});
    py::gil_scoped_release release;
    forward(p, key, out_view, is_additive, threads);
  });
  m.def("weights", [](py::handle problem, py::handle attention, int threads) {
    const Problem p = read_problem({problem});
    const View view = read_view({attention}, 2);
    const GivenKey key = read_key(p, {problem});
    py::gil_scoped_release release;
    weights(p, key, view, threads);
  });
  m.def("backward", [](py::handle problem, py::handle gradients, bool is_additive, int threads) {
    const Problem p = read_problem({problem});
    const Gradients grads = read_gradients({gradients}, p.has_channels());
    const GivenKey key = read_key(p, {problem}, Item{gradients}[2].object);
    py::gil_scoped_release release;
    backward(p, key, grads, is_additive, threads);
  });
}

void bind_features(py::module_& m) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  m.def(
      "elu",
      [](uintptr_t x, uintptr_t d_out, uintptr_t result, int64_t count, float alpha, int threads) {
        const Kernels& build = kernels();
        parallel_ranges(count, kGrain / 4, threads, [&](int64_t begin, int64_t end) {
          build.elu(at<float>(x) + begin, d_out ? at<float>(d_out) + begin : nullptr,
                    at<float>(result) + begin, end - begin, alpha);
        });
      },
      without_gil);
  // `allocate(count)` gives the addresses to fill. It is not called if there are more than `limit`.
  m.def("list_non_zeros",
        [](uintptr_t matrix, std::array<int64_t, 4> sizes, int64_t limit, py::handle allocate, int threads) {
          py::gil_scoped_release release;
          const NonZeros found(at<char>(matrix), sizes[0], sizes[1], sizes[2], sizes[3], limit, threads);
          if (found.count() < 0) return;
          const auto [entries, values] = [&] {
            py::gil_scoped_acquire acquire;
            return allocate(found.count()).cast<std::pair<uintptr_t, uintptr_t>>();
          }();
          found.write(at<int32_t>(entries), at<char>(values), threads);
        });
  m.def("drop_elements",
        [](int dtype, uintptr_t x, uintptr_t out, int64_t count, py::handle rule, int threads) {
          const DropoutRule dropout = read_dropout({rule});
          const Kernels& build = kernels();
          py::gil_scoped_release release;
          parallel_ranges(count, kGrain, threads, [&](int64_t begin, int64_t end) {
            build.drop_elements(DType(dtype), at<void>(x), at<void>(out), begin, end, dropout);
          });
        });
}

void bind_products(py::module_& m) {
  using Given = std::pair<uintptr_t, std::array<int64_t, 4>>;
  m.def("multiply",
        [](Given a, Given b, Given c, std::array<int64_t, 5> sizes, bool is_double, bool adds, int threads) {
          const auto read = [](const Given& given) {
            const auto& s = given.second;
            return Products::Matrices{at<void>(given.first), {s[0], s[1], s[2], s[3]}};
          };
          const Products p{read(a), read(b), read(c), sizes[1], sizes[4], sizes[3], is_double, adds};
          const int64_t blocks = sizes[0], rows = sizes[2];
          const int64_t grain = 8 * (kGrain / (p.heads * p.inner * p.columns + 1) + 1);
          const Kernels& build = kernels();
          py::gil_scoped_release release;
          parallel_ranges(blocks * rows, grain, threads, [&](int64_t begin, int64_t end) {
            for (int64_t block = begin / rows; block * rows < end; ++block)
              build.multiply(p, block, std::max<int64_t>(begin - block * rows, 0),
                             std::min(end - block * rows, rows));
          });
        });
}

void bind_dense(py::module_& m) {
  const auto read_job = [](py::handle problem, py::handle bits) {
    const Item mask{bits};
    return DenseJob{read_problem({problem}),
                    {mask[0].address<uint32_t>(), mask[1].integer(), mask[2].integer()}};
  };
  const auto bind_result = [&](const char* name, auto run, int64_t axes) {
    m.def(name, [=](py::handle problem, py::handle mask, py::handle result, int threads) {
      DenseJob job = read_job(problem, mask);
      job.result = read_view({result}, axes);
      py::gil_scoped_release release;
      run(job, threads);
    });
  };
  bind_result("dense_forward", dense_forward, 3);
  bind_result("dense_weights", dense_weights, 2);
  m.def("dense_backward", [=](py::handle problem, py::handle mask, py::handle gradients, int threads) {
    DenseJob job = read_job(problem, mask);
    job.grads = read_gradients({gradients}, job.problem.has_channels());
    py::gil_scoped_release release;
    dense_backward(job, threads);
  });
}

void bind_aggregate(py::module_& m) {
  m.def("gather", [](py::handle call, py::handle out, py::handle winner, int threads) {
    const Gather g = read_gather({call});
    const View out_view = read_view({out}, 2), winner_view = read_view({winner}, 2);
    py::gil_scoped_release release;
    gather(g, out_view, winner_view, threads);
  });
  m.def("edge_dots", [](py::handle call, py::handle own, py::handle dots, int threads) {
    const Gather g = read_gather({call});
    const View own_view = read_view({own}, 2), dots_view = read_column({dots});
    py::gil_scoped_release release;
    edge_dots(g, own_view, dots_view, threads);
  });
}

void bind_graphs(py::module_& m) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  m.def(
      "count_edges",
      [](uintptr_t ids, int64_t id_bytes, int64_t count, int64_t num_src, int64_t num_dst, bool loops) {
        return count_edges({at<void>(ids), id_bytes, count, num_src, num_dst, loops});
      },
      without_gil);
  m.def(
      "sort_edges",
      [](uintptr_t ids, int64_t id_bytes, int64_t count, int64_t num_src, int64_t num_dst, bool loops,
         const std::vector<uintptr_t>& arrays, int threads) {
        const auto array = [&](int i) { return at<int32_t>(arrays.at(i)); };
        return sort_edges({at<void>(ids), id_bytes, count, num_src, num_dst, loops},
                          {array(0), array(1), array(2)}, {array(3), array(4), array(5)},
                          loops ? array(6) : nullptr, threads);
      },
      without_gil);
  m.def("pack_bits", [](py::handle matrix, py::handle edge_test, uintptr_t bits, int threads) {
    const Item adj{matrix}, rule{edge_test};
    const char* data = adj[0].address<char>();
    const int64_t size = adj[1].integer(), rows = adj[2].integer(), columns = adj[3].integer();
    const int64_t stride = adj[4].integer() * size, words = (columns + 31) / 32;
    const EdgeTest test{rule[0].integer() != 0, rule[1].integer(), rule[2].integer()};
    const Kernels& build = kernels();
    py::gil_scoped_release release;
    std::atomic<bool> has_sign{false};
    parallel_ranges(rows, kGrain / (columns + 1) + 1, threads, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        build.pack_row(data + row * stride, size, columns, test, at<uint32_t>(bits) + row * words);
        if (has_sign_bit(data + row * stride, size, columns)) has_sign.store(true, std::memory_order_relaxed);
      }
    });
    return has_sign.load();
  });
  m.def(
      "survey_bits",
      [](uintptr_t bits, int64_t rows, int64_t words) {
        const Kernels& build = kernels();
        int64_t edges = 0;
        bool has_empty_rows = false;
        for (int64_t row = 0; row < rows; ++row) {
          const int64_t degree = build.count_bits(at<uint32_t>(bits) + row * words, words);
          edges += degree;
          has_empty_rows |= degree == 0;
        }
        return std::pair(edges, has_empty_rows);
      },
      without_gil);
  m.def(
      "list_bits",
      [](uintptr_t bits, int64_t rows, int64_t words, uintptr_t edge_index, int64_t count) {
        list_bits(at<uint32_t>(bits), rows, words, at<int32_t>(edge_index), at<int32_t>(edge_index) + count);
      },
      without_gil);
  m.def(
      "same_bytes",
      [](uintptr_t a, uintptr_t b, int64_t bytes, int threads) {
        std::atomic<bool> same = true;
        parallel_ranges(bytes, 2 * kGrain, threads, [&](int64_t begin, int64_t end) {
          if (same && std::memcmp(at<char>(a) + begin, at<char>(b) + begin, end - begin)) same = false;
        });
        return same.load();
      },
      without_gil);
}

}  // namespace
}  // namespace fastgat::cpu

PYBIND11_MODULE(_cpu, m) {
  using namespace fastgat::cpu;
  if (instruction_sets().empty())
    throw py::import_error("it was built for no instruction set of this processor");
  watch_signals();
  m.def("use_openmp", use_openmp);
  m.def("instruction_sets", instruction_sets);
  m.def("instruction_set", instruction_set);
  m.def("select_instruction_set", select_instruction_set);
  m.def("is_amd", is_amd);
  m.def("allow_streaming", allow_streaming);
  m.def("prefer_huge_pages", [](uintptr_t data, int64_t bytes) { prefer_huge_pages(at<void>(data), bytes); });
  bind_attention(m);
  bind_features(m);
  bind_products(m);
  bind_dense(m);
  bind_aggregate(m);
  bind_graphs(m);
  layer::bind(m);
  program::bind(m);
  sampling::bind(m);
}
