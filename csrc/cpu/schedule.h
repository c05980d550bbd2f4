// Cuts sorted edges into tasks of about equal work, and tasks into tiles.
#pragma once

#include <vector>

#include "cpu/buffer.h"
#include "cpu/hubs.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace fastgat::cpu {

class Schedule {
 public:
  // Enough to balance many cores.
  static constexpr int64_t kMaxTasks = 1024;

  // `row_size` is the number of features gathered per edge; `partial_size` a chunk's results in sums.
  Schedule(const Rows& rows, int64_t batch, int64_t row_size, int64_t partial_size, int64_t sum_bytes,
           int64_t tile_edges = kTileEdges, int64_t max_tasks = kMaxTasks)
      : rows_(rows),
        batch_(batch),
        partial_size_(partial_size),
        sum_bytes_(sum_bytes),
        tile_edges_(tile_edges),
        chunks_(find_chunks(rows)),
        partials_(batch * int64_t(chunks_.size()) * partial_size * sum_bytes) {
    const int64_t total = cost_before(rows.count);
    task_cost_ = std::max({kTaskFeatures / row_size, 2 * kTileEdges, total / max_tasks});
    row_tasks_ = (total + task_cost_ - 1) / task_cost_;
  }

  bool has_hubs() const { return !chunks_.empty(); }
  int64_t num_tasks(bool hubs_only = false) const {
    return batch_ * (int64_t(chunks_.size()) + (hubs_only ? 0 : row_tasks_));
  }

  // Calls f on the tiles of a task. The chunks of hubs, which are the longest, come first.
  template <class F>
  void for_each_tile(int64_t task, F f) const {
    const int64_t chunk_tasks = num_tasks(true);
    if (task < chunk_tasks) {
      const Chunk& chunk = chunks_[task % chunks_.size()];
      return f(tile(task / chunks_.size(), chunk.row, 1, chunk.slots, partial(task)));
    }
    const int64_t sample = (task - chunk_tasks) / row_tasks_, piece = (task - chunk_tasks) % row_tasks_;
    const int32_t* ptr = rows_.ptr;
    const int64_t last = first_row(piece + 1);
    for (int64_t row = first_row(piece), next, step = 0; row < last; row = next) {
      if (is_interrupted_at(step++, 1024)) return;
      next = row + 1;
      if (Chunks<kChunkEdges>{ptr[row], ptr[next]}.is_hub()) continue;
      const int64_t limit = std::min(last, row + kTileRows);
      while (next < limit && ptr[next + 1] - ptr[row] <= tile_edges_) ++next;
      f(tile(sample, row, next - row, ptr + row, nullptr));
    }
  }

  template <class F>
  void for_each_hub(int threads, F f) const {
    parallel_for(num_tasks(true), threads, [&](int64_t task, int) {
      const Chunk& chunk = chunks_[task % chunks_.size()];
      if (chunk.slots[0] != rows_.ptr[chunk.row]) return;
      const int64_t count = Chunks<kChunkEdges>{chunk.slots[0], rows_.ptr[chunk.row + 1]}.count();
      f(Hub{int64_t(task / chunks_.size()), chunk.row, count, partial(task), partial_size_});
    });
  }

 private:
  // A row costs about as much as this many edges.
  static constexpr int64_t kRowCost = 4;
  // Enough work in a task to hide its hand-over.
  static constexpr int64_t kTaskFeatures = 1 << 16;

  struct Chunk {
    int64_t row;
    int32_t slots[2];
  };

  static std::vector<Chunk> find_chunks(const Rows& rows) {
    std::vector<Chunk> found;
    for (int64_t first = 0, last; first < rows.count; first = last) {
      last = std::min(first + kTileRows, rows.count);
      // These rows together are shorter than a hub.
      if (!Chunks<kChunkEdges>{rows.ptr[first], rows.ptr[last]}.is_hub()) continue;
      for (int64_t row = first; row < last; ++row) {
        const Chunks<kChunkEdges> chunks{rows.ptr[row], rows.ptr[row + 1]};
        for (int64_t c = 0; chunks.is_hub() && c < chunks.count(); ++c)
          found.push_back({row, {int32_t(chunks.chunk_begin(c)), int32_t(chunks.chunk_end(c))}});
      }
    }
    return found;
  }

  int64_t cost_before(int64_t row) const { return rows_.ptr[row] + kRowCost * row; }
  int64_t first_row(int64_t piece) const {
    return first_where(rows_.count, [&](int64_t row) { return cost_before(row) >= piece * task_cost_; });
  }
  void* partial(int64_t task) const { return partials_.data() + task * partial_size_ * sum_bytes_; }
  Tile tile(int64_t sample, int64_t row, int64_t count, const int32_t* ptr, void* partial) const {
    const int64_t left = rows_.ptr[rows_.count] - ptr[0];
    return {sample, row, count, ptr, rows_.neighbor + ptr[0], rows_.edge + ptr[0], left, partial};
  }

  Rows rows_;
  int64_t batch_, partial_size_, sum_bytes_, tile_edges_;
  std::vector<Chunk> chunks_;
  Buffer partials_;
  int64_t task_cost_, row_tasks_;
};

}  // namespace fastgat::cpu
