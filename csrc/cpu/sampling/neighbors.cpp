#include "cpu/sampling/neighbors.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "cpu/buffer.h"
#include "cpu/sampling/tasks.h"

namespace fastgat::cpu::sampling {
namespace {

constexpr int64_t kRowsPerTask = 128;
// Below this many edges, waking the other threads costs more than the draws.
constexpr int64_t kParallelEdges = 2048;
// Clearing this many entries of a plain array costs about as much as hashing one id.
constexpr int64_t kEntriesPerId = 32;

// Draws distinct indices of a row that is longer than the sample.
class DistinctDraws {
 public:
  void draw(const Table& table, Row row, int32_t count, Random& random, int32_t* out) {
    if (taken_.size() <= size_t(row.degree / 64)) taken_.resize(row.degree / 64 + 1);
    table.weight ? weighted(table, row, count, random, out) : uniform(row.degree, count, random, out);
    for (int32_t i = 0; i < count; ++i) taken_[out[i] / 64] = 0;
  }

 private:
  bool is_taken(uint32_t index) const { return taken_[index / 64] >> index % 64 & 1; }
  int32_t take(uint32_t index) {
    taken_[index / 64] |= uint64_t(1) << index % 64;
    return int32_t(index);
  }

  // Floyd's algorithm: one draw for each index.
  void uniform(int32_t degree, int32_t count, Random& random, int32_t* out) {
    for (int32_t last = degree - count; last < degree; ++last) {
      const int32_t index = random.pick(last + 1).index;
      *out++ = take(is_taken(index) ? last : index);
    }
  }

  // Each draw is in proportion to weight among the edges left. Repeats are thrown away until they have cost
  // as much as a pass over the row. The rest are then the first to ring of exponential clocks whose rates
  // are the weights, which is the same distribution.
  void weighted(const Table& table, Row row, int32_t count, Random& random, int32_t* out) {
    int32_t drawn = 0;
    for (int64_t repeats = 0; drawn < count && repeats < 2 * int64_t(row.degree);) {
      const int32_t index = table.resolve(row, random.pick(row.degree));
      if (is_taken(index)) {
        ++repeats;
      } else {
        out[drawn++] = take(index);
      }
    }
    if (drawn == count) return;
    clocks_.clear();
    for (int32_t index = 0; index < row.degree; ++index) {
      if (is_taken(index)) continue;
      const double log_time =
          std::log(-std::log(random.uniform())) - std::log(table.weight[row.begin + index]);
      clocks_.emplace_back(log_time, index);
    }
    std::partial_sort(clocks_.begin(), clocks_.begin() + (count - drawn), clocks_.end());
    for (int32_t i = drawn; i < count; ++i) out[i] = clocks_[i - drawn].second;
  }

  std::vector<uint64_t> taken_;  // all zero between rows
  std::vector<std::pair<double, int32_t>> clocks_;
};

// `entry(node)` is where the node's position is kept, or -1 before it has one.
template <class Entry>
int64_t renumber(const int32_t* targets, int64_t count, const int32_t* ptr, int32_t* source, int32_t* nodes,
                 Entry entry) {
  std::copy_n(targets, count, nodes);
  for (int64_t row = count - 1; row >= 0; --row) entry(targets[row]) = int32_t(row);
  int32_t size = int32_t(count);
  for (int32_t row = 0, slot = 0; row < count; ++row) {
    for (const int32_t end = ptr[row + 1], target = targets[row]; slot < end; ++slot) {
      const int32_t node = source[slot];
      int32_t& kept = entry(node);
      // Whether a node is new cannot be predicted, so there is no branch on it.
      const int32_t is_new = kept < 0, position = kept + (-is_new & (size + 1));
      kept = position;
      nodes[size] = node;
      size += is_new;
      // A loop must stay a loop, which layers replace, even where its node is a target twice.
      source[slot] = node == target ? row : position;
    }
  }
  return size;
}

}  // namespace

int64_t count_sample(const Table& table, const Request& request, int32_t* ptr) {
  const int64_t fanout = request.fanout;
  int64_t total = ptr[0] = 0;
  for (int64_t i = 0; i < request.count; ++i) {
    const int64_t degree = table.row(request.targets[i]).degree;
    total += fanout < 0 ? degree : request.replace && degree ? fanout : std::min(degree, fanout);
    ptr[i + 1] = int32_t(total);
  }
  return total;
}

void draw_sample(const Table& table, const Request& request, uint64_t seed, const int32_t* ptr,
                 int32_t* source, int32_t* origin, int threads) {
  const bool replace = request.replace && request.fanout >= 0;
  const auto task = [&](int64_t begin, int64_t end, DistinctDraws& distinct) {
    for (int64_t i = begin; i < end; ++i) {
      const Row row = table.row(request.targets[i]);
      const int32_t count = ptr[i + 1] - ptr[i];
      int32_t* slots = origin + ptr[i];
      if (!replace && count == row.degree) {
        std::iota(slots, slots + count, row.begin);
        continue;
      }
      Random random(seed, i);
      if (replace) {
        for (int32_t k = 0; k < count; ++k) slots[k] = table.resolve(row, random.pick(row.degree));
      } else {
        distinct.draw(table, row, count, random, slots);
      }
      for (int32_t k = 0; k < count; ++k) slots[k] += row.begin;
    }
    // The reads have a loop to themselves, where their cache misses overlap.
    for (int32_t k = ptr[begin], last = ptr[end]; k < last; ++k) {
      const int32_t slot = origin[k];
      source[k] = table.neighbor[slot];
      origin[k] = table.edge[slot];
    }
  };
  parallel_with<DistinctDraws>(request.count, kRowsPerTask, ptr[request.count] < kParallelEdges ? 1 : threads,
                               task);
}

int64_t relabel(const int32_t* targets, int64_t count, const int32_t* ptr, int32_t* source, int64_t num_nodes,
                int32_t* nodes) {
  const int64_t ids = count + ptr[count];
  if (num_nodes <= kEntriesPerId * ids) {
    const Buffer buffer(num_nodes * sizeof(int32_t));
    int32_t* positions = buffer.data<int32_t>();
    std::fill_n(positions, num_nodes, -1);
    return renumber(targets, count, ptr, source, nodes,
                    [=](int32_t node) -> int32_t& { return positions[node]; });
  }
  // Open addressing, at most half full. Keys are read from `nodes`.
  int bits = 1;
  while ((int64_t(1) << bits) < 2 * ids) ++bits;
  std::vector<int32_t> positions(size_t(1) << bits, -1);
  return renumber(targets, count, ptr, source, nodes, [&](int32_t node) -> int32_t& {
    size_t at = uint64_t(node) * 0x9E3779B97F4A7C15 >> (64 - bits);
    while (positions[at] >= 0 && nodes[positions[at]] != node) at = (at + 1) & (positions.size() - 1);
    return positions[at];
  });
}

}  // namespace fastgat::cpu::sampling
