// The edges that a sampler draws from: the Table of fastgat/sampling/tables.py.
#pragma once

#include <cstdint>

#include "cpu/sampling/random.h"

namespace fastgat::cpu::sampling {

// One column of a row's alias table: keep the picked edge if the coin is below `keep`, else take `other`.
struct Alias {
  uint32_t keep;
  int32_t other;
};

// A node's edges are the slots [begin, begin + degree).
struct Row {
  int32_t begin, degree;
};

struct Table {
  int64_t rows;
  const int32_t *ptr, *neighbor, *edge;
  // Null where all edges weigh the same. Weights are positive, and `total` holds each row's sum.
  const double *weight, *total;
  const Alias* alias;

  Row row(int64_t node) const { return {ptr[node], ptr[node + 1] - ptr[node]}; }

  // Turns a uniform pick into an index in the row that is drawn in proportion to weight.
  int32_t resolve(Row row, Pick pick) const {
    if (!alias) return pick.index;
    const Alias column = alias[row.begin + pick.index];
    return pick.coin < column.keep ? pick.index : column.other;
  }
};

// Fills `total` and `alias` from the table's weights.
void build_alias(const Table& table, double* total, Alias* alias, int threads);

// Lists the edges by their other end, with ascending neighbours. Returns whether a row of `table` is empty.
bool transpose(const Table& table, int64_t columns, int32_t* ptr, int32_t* neighbor, int32_t* edge);

}  // namespace fastgat::cpu::sampling
