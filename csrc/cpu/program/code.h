// An edge program as the interpreter reads it. fastgat/backends/cpu/program.py writes it, and
// fastgat/program/steps.py says what each operation computes.
#pragma once

#include <cstdint>
#include <vector>

#include "common/problem.h"

namespace fastgat::cpu::program {

// clang-format off
#define FASTGAT_OPERATIONS(X)                                                                              \
  X(load) X(store) X(sum) X(max) X(constant) X(iota) X(noise) X(lookup)                                    \
  X(spread) X(fold) X(fold_max) X(take) X(product) X(outer)                                                \
  X(add) X(sub) X(mul) X(div) X(maximum) X(minimum) X(pow) X(atan2) X(gt) X(ge) X(eq) X(where) X(gate)     \
  X(mul_add) X(sigmoid_slope) X(tanh_slope) X(leaky)                                                       \
  X(neg) X(abs) X(sqrt) X(exp) X(expm1) X(log) X(log1p) X(sigmoid) X(tanh) X(erf) X(sin) X(cos) X(floor)   \
  X(round) X(relu)
// clang-format on

enum class Op {
#define FASTGAT_NAME(name) name,
  FASTGAT_OPERATIONS(FASTGAT_NAME)
#undef FASTGAT_NAME
};

// What a tensor has a row for.
enum Place { kShared, kDst, kSrc, kEdge };

// How a tensor's numbers are stored. Only those with a row for each edge can differ from the program's type.
enum class Storage { kFloat32, kFloat64, kFloat16, kBFloat16, kBool };

struct Instruction {
  Op op;
  int args[3];  // earlier instructions, or -1. `_merged` in program.py adds some to a step's own
  int tensor;   // that it reads or writes, or -1
  Place place;  // of that tensor
  int64_t width;
  int64_t offset;  // of its result in a thread's scratch, in numbers. No result overlaps its own operands
  int64_t sizes[4];
  double number;
  std::vector<int32_t> runs;  // for `take`: (from or -1 for zeros, count), one after the other

  bool is_total() const { return op == Op::sum || op == Op::max || op == Op::outer; }
};

// One pass over all edges, over the nodes of one end that have edges, or over the one shared row.
struct Sweep {
  Place domain;
  int64_t tile;     // the rows that each instruction takes at a time
  int64_t scratch;  // the numbers that it needs for each row of a tile
  int64_t cost;     // of a row, counted in pointwise operations on one number
  std::vector<Instruction> code;
};

struct Tensor {
  char* data;
  int64_t stride;  // between rows, in bytes
  Storage storage;
};

// Some rows of a sweep, by their index in the tensors of each place.
struct Span {
  static constexpr int64_t kMax = 512;
  int64_t count = 0;
  int64_t index[4][kMax];
};

constexpr int64_t kMaxTile = 64;

// The rows of an instruction's result for the present tile.
struct Register {
  void* rows[kMaxTile];
  bool is_packed;  // whether they follow each other in scratch
};

// What a thread needs to run spans.
struct Frame {
  const Sweep* sweep;
  const Tensor* tensors;
  int64_t seed;
  Register* registers;
  char* scratch;
  const char** upcoming;  // room for a tile of rows for each instruction
  // For each total that is shared or may be a hub's: a row that takes its sums in place of the tensor.
  char** aside;
  Place hub_place;
  int64_t hub;       // the node whose sums go aside, or -1
  unsigned written;  // a bit for each place whose results are wanted
};

struct Interpreter {
  void (*prepare)(const Frame&);  // once for each thread and sweep
  void (*run)(const Frame&, const Span&);
};

}  // namespace fastgat::cpu::program
