#include "cpu/sampling/table.h"

#include <numeric>
#include <utility>

#include "cpu/sampling/tasks.h"

namespace fastgat::cpu::sampling {
namespace {

constexpr int64_t kRowsPerTask = 256;

struct Columns {
  std::vector<double> height;
  std::vector<int32_t> low, high;
};

// Vose's method: each column lower than the mean is topped up from one that is higher.
void fill_alias(const double* weight, int32_t degree, double total, Alias* alias, Columns& columns) {
  auto& [height, low, high] = columns;
  height.resize(degree);
  low.clear();
  high.clear();
  for (int32_t i = 0; i < degree; ++i) {
    height[i] = weight[i] / total * degree;
    alias[i] = {0, i};
    (height[i] < 1 ? low : high).push_back(i);
  }
  while (!low.empty() && !high.empty()) {
    const int32_t taker = low.back(), giver = high.back();
    low.pop_back();
    alias[taker] = {uint32_t(height[taker] * 0x1p32), giver};
    height[giver] = (height[giver] - 1) + height[taker];
    if (height[giver] < 1) {
      high.pop_back();
      low.push_back(giver);
    }
  }
}

}  // namespace

void build_alias(const Table& table, double* total, Alias* alias, int threads) {
  parallel_with<Columns>(table.rows, kRowsPerTask, threads, [&](int64_t begin, int64_t end, Columns& own) {
    for (int64_t node = begin; node < end; ++node) {
      const Row row = table.row(node);
      const double* weight = table.weight + row.begin;
      total[node] = std::accumulate(weight, weight + row.degree, 0.0);
      fill_alias(weight, row.degree, total[node], alias + row.begin, own);
    }
  });
}

bool transpose(const Table& table, int64_t columns, int32_t* ptr, int32_t* neighbor, int32_t* edge) {
  std::fill_n(ptr, columns + 1, 0);
  int32_t* cursor = ptr + 1;  // ends at the start of the next row
  for (int32_t slot = 0, end = table.ptr[table.rows]; slot < end; ++slot) ++cursor[table.neighbor[slot]];
  int32_t position = 0;
  for (int64_t column = 0; column < columns; ++column) position += std::exchange(cursor[column], position);
  bool has_empty_rows = false;
  for (int32_t node = 0, slot = 0; node < table.rows; ++node) {
    if (is_interrupted_at(node, 4096)) throw_if_interrupted();
    const int32_t end = table.ptr[node + 1];
    has_empty_rows |= slot == end;
    for (; slot < end; ++slot) {
      const int32_t to = cursor[table.neighbor[slot]]++;
      neighbor[to] = node;
      edge[to] = table.edge[slot];
    }
  }
  return has_empty_rows;
}

}  // namespace fastgat::cpu::sampling
