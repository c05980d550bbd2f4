#include "cpu/program/bindings.h"

#include "common/bindings.h"
#include "cpu/program/sweep.h"

namespace fastgat::cpu::program {
namespace {

struct Plan {
  std::vector<Sweep> sweeps;
  bool is_double;
};

Op op_named(const std::string& name) {
#define FASTGAT_NAME(own) \
  if (name == #own) return Op::own;
  FASTGAT_OPERATIONS(FASTGAT_NAME)
#undef FASTGAT_NAME
  throw pybind11::value_error("the CPU engine has no operation " + name);
}

// An `Instruction` of fastgat/backends/cpu/program.py.
Instruction read_instruction(Item item) {
  Instruction is{op_named(item[0].object.cast<std::string>()),
                 {-1, -1, -1},
                 int(item[2].integer()),
                 Place(item[3].integer()),
                 item[4].integer(),
                 item[5].integer(),
                 {},
                 item[7].real(),
                 {}};
  for (int64_t k = 0; k < std::min<int64_t>(item[1].size(), 3); ++k) is.args[k] = item[1][k].integer();
  for (int64_t k = 0; k < std::min<int64_t>(item[6].size(), 4); ++k) is.sizes[k] = item[6][k].integer();
  for (int64_t k = 0; k < item[8].size(); ++k) is.runs.push_back(item[8][k].integer());
  return is;
}

pybind11::capsule make_plan(pybind11::handle sweeps, bool is_double) {
  auto plan = std::make_unique<Plan>(Plan{{}, is_double});
  for (int64_t s = 0; s < Item{sweeps}.size(); ++s) {
    const Item item = Item{sweeps}[s];
    Sweep sweep{Place(item[0].integer()), item[1].integer(), item[2].integer(), item[3].integer(), {}};
    for (int64_t k = 0; k < item[4].size(); ++k) sweep.code.push_back(read_instruction(item[4][k]));
    plan->sweeps.push_back(std::move(sweep));
  }
  return pybind11::capsule(plan.release(), [](void* own) { delete static_cast<Plan*>(own); });
}

// `dtypes` are torch's, in the order of `Storage`.
Tensor read_tensor(Item item, Item dtypes) {
  static PyObject* const name = PyUnicode_InternFromString("dtype");
  constexpr int64_t kBytes[] = {4, 8, 2, 2, 1};
  const pybind11::object dtype = item.object.attr(name), held = item.strides();
  int storage = 0;
  while (!dtypes[storage].object.is(dtype)) ++storage;
  const int64_t stride = Item{held}.size() ? Item{held}[0].integer() : 0;
  return {item.data<char>(), stride * kBytes[storage], Storage(storage)};
}

// `rows` is None for all pairs.
void run_plan(pybind11::capsule held, pybind11::handle rows, int64_t num_src, int64_t num_dst,
              pybind11::handle tensors, pybind11::handle dtypes, int64_t seed, int threads) {
  const Plan& plan = *held.get_pointer<Plan>();
  const auto end = [&](Place place, int64_t count, int64_t others) {
    return End{place, rows.is_none() ? Rows{{}, {}, {}, count} : read_rows(Item{rows}[place == kSrc], count),
               others};
  };
  Call call{end(kDst, num_dst, num_src), end(kSrc, num_src, num_dst), {}, seed, plan.is_double, threads};
  for (int64_t k = 0; k < Item{tensors}.size(); ++k) {
    call.tensors.push_back(read_tensor(Item{tensors}[k], Item{dtypes}));
  }
  pybind11::gil_scoped_release release;
  for (const Sweep& sweep : plan.sweeps) run(sweep, call);
}

}  // namespace

void bind(pybind11::module_& m) {
  m.def("make_plan", make_plan);
  m.def("run_plan", run_plan);
}

}  // namespace fastgat::cpu::program
