// What the steps of a layer share: its sizes, its memory, and passes over rows.
#pragma once

#include <cstring>
#include <forward_list>
#include <utility>

#include "cpu/attention.h"
#include "cpu/buffer.h"
#include "cpu/isa.h"
#include "cpu/layer/layer.h"
#include "cpu/products.h"
#include "cpu/threads.h"

namespace fastgat::cpu::layer {

// Positions in the list of common/scores/scores.h.
enum Score { kAdditive, kGatv2, kDot };

template <class S>
LayerTensors<S> typed(const LayerAddresses& addresses) {
  LayerTensors<S> tensors;
  std::memcpy(&tensors, addresses.data(), sizeof tensors);
  return tensors;
}

struct Sizes {
  const int score;
  const int64_t num_src, num_dst, num_edges, features, heads, given_width;
  const bool is_fast;        // whether attention takes GAT's fast path
  const int64_t width, row;  // of a head and of all heads, with the padding that the other kernels need
  const int64_t out_row;

  explicit Sizes(const Layer& layer) : Sizes(layer, layer.attention) {}

 private:
  Sizes(const Layer& layer, const Problem& p)
      : score(p.score),
        num_src(p.by_src.count),
        num_dst(p.by_dst.count),
        num_edges(p.num_edges),
        features(layer.features),
        heads(p.heads),
        given_width(p.width),
        is_fast(score == kAdditive &&
                suits_fast_path(p.dtype == DType::kFloat64, heads, p.width, num_edges, num_dst, !features)),
        width(is_fast ? p.width : std::max(p.width, kMinWidth)),
        row(heads * width),
        out_row((layer.averages ? 1 : heads) * given_width) {}
};

// Where each part of the workspace starts, or -1 for a part that the layer lacks. The rows that attention
// gathers come first, and so start on cache lines whenever they fill whole ones.
struct Workspace {
  int64_t value, key, query;        // the projections that this call computes from a weight
  int64_t node_scores, dst_scores;  // GAT: [2, N_src, H] from the values, and [N_dst, H] from x_dst
  int64_t stats, sums;              // as in `Problem`
  int64_t attr_query, attr_sums;    // as in `Projected`
  int64_t joined, skip, gates;      // the two sides of the gate, and its share for the skip
  int64_t edges;                    // GAT's edge scores, or else edge_attr with the rows of new loops
  int64_t edge_sources;             // with `on_edges`, each edge's key and then each edge's value
  int64_t size = 0;

  explicit Workspace(const Layer& layer) {
    const Sizes n(layer);
    const auto in = typed<char>(layer.in);
    const auto take = [&](bool is_there, int64_t numbers) {
      return is_there ? std::exchange(size, size + numbers) : -1;
    };
    const bool is_gat = n.score == kAdditive, saves_all = layer.saving == Saving::kAll;
    value = take(in.value.weight, n.num_src * n.row), key = take(in.key.weight, n.num_src * n.row);
    query = take(in.query.weight && !is_gat, n.num_dst * n.row);
    edge_sources = take(layer.on_edges, 2 * n.num_edges * n.row);
    node_scores = take(is_gat, 2 * n.num_src * n.heads);
    dst_scores = take(is_gat && (in.query.weight || !in.att_dst), n.num_dst * n.heads);
    stats = take(layer.saving != Saving::kNothing, 2 * n.num_dst * n.heads);
    for (int64_t* part : {&attr_query, &attr_sums})
      *part = take(n.score == kDot && n.features && !layer.on_edges, n.num_dst * n.heads * n.features);
    joined = take(in.gate, n.num_dst * n.out_row), gates = take(in.gate, n.num_dst);
    skip = take(in.gate && in.skip.weight, n.num_dst * n.out_row);
    if (saves_all) size = round_up(size, kMaxLanes);
    edges = take(saves_all && n.features && (is_gat || layer.edges.self_loops),
                 n.num_edges * (is_gat ? n.heads : n.features));
    if (saves_all) size = round_up(size, kMaxLanes);
    const int64_t outputs = n.num_dst * n.row;
    sums = take(saves_all && n.is_fast &&
                    is_worth_saving_sums(outputs, 4 * n.width, n.num_edges, n.num_dst, !n.features),
                2 * outputs);
  }
};

template <class S>
class Context : public Sizes {
 public:
  // A task takes this many rows. It sums them in runs, since a longer sum would round more.
  static constexpr int64_t kTaskRows = 128, kRunRows = 16;

  const Layer& layer;
  const Workspace at;
  const int threads;
  const Kernels& build = kernels();
  LayerTensors<S> in;

  Context(const Layer& layer, void* workspace, int threads)
      : Sizes(layer), layer(layer), at(layer), threads(threads), in(typed<S>(layer.in)) {
    workspace_ = workspace ? static_cast<S*>(workspace) : temporary(at.size);
  }

  S* kept(int64_t start) const { return start < 0 ? nullptr : workspace_ + start; }
  // Memory that lasts as long as the call.
  template <class T = S>
  T* temporary(int64_t count) {
    return buffers_.emplace_front(std::max<int64_t>(count, 1) * sizeof(T)).template data<T>();
  }
  S* zeros(int64_t count) { return static_cast<S*>(std::memset(temporary(count), 0, count * sizeof(S))); }
  S* or_temporary(S* wanted, int64_t count) { return wanted ? wanted : temporary(count); }

  Matrix<S> x_src() const { return {in.x_src, layer.in_src}; }
  Matrix<S> x_dst() const { return in.x_dst ? Matrix<S>{in.x_dst, layer.in_dst} : x_src(); }

  // On this thread: each row of `to` = its factor times that of `from`, or with `adds` += that.
  void scale_rows(Matrix<S> to, Matrix<S> factors, Matrix<S> from, int64_t rows, int64_t columns,
                  bool adds = false) const {
    build.scale_rows({factors, from, to, rows, columns, sizeof(S) == 8, adds});
  }
  void copy_rows(Matrix<S> to, Matrix<S> from, int64_t rows, int64_t columns, bool adds = false) const {
    S one = 1;
    scale_rows(to, {&one}, from, rows, columns, adds);
  }
  void dot_rows(S* to, Matrix<S> a, Matrix<S> b, int64_t rows, int64_t columns, bool adds = false) const {
    build.dot_rows({a, b, Matrix<S>{to, 1}, rows, columns, sizeof(S) == 8, adds});
  }

  // Calls f(first row, number of rows) on all threads, if the rows are worth waking them.
  template <class F>
  void for_blocks(int64_t rows, int64_t columns, F f) const {
    constexpr int64_t kParallelNumbers = 1 << 15;
    parallel_ranges(rows, kTaskRows, rows * columns < kParallelNumbers ? 1 : threads,
                    [&](int64_t begin, int64_t end) { f(begin, end - begin); });
  }
  // As `scale_rows` with one factor, for contiguous matrices and on all threads.
  void scale_all(S* to, S factor, S* from, int64_t rows, int64_t columns, bool adds) const {
    for_blocks(rows, columns, [&](int64_t first, int64_t count) {
      scale_rows({to + first * columns}, {&factor}, {from + first * columns}, 1, count * columns, adds);
    });
  }
  // total = the sum of what f(first row, number of rows, sums) adds to `size` zeros of its own.
  template <class F>
  void sum_blocks(int64_t rows, int64_t columns, int64_t size, S* total, F f) {
    const int64_t blocks = divide_up(rows, kTaskRows);
    S* shares = blocks == 1 ? total : temporary(blocks * size);
    for_blocks(rows, columns, [&](int64_t first, int64_t count) {
      S* sums = shares + first / kTaskRows * size;
      std::fill_n(sums, size, S(0)), f(first, count, sums);
    });
    if (shares != total) add_shares(shares, blocks, size, total);
  }
  // The gradient of a bias, unless `total` is null.
  void sum_rows(S* total, S* from, int64_t rows, int64_t columns) {
    if (!total) return;
    sum_blocks(rows, columns, columns, total, [&](int64_t first, int64_t count, S* sums) {
      S one = 1;
      for (int64_t run = first; run < first + count; run += kRunRows) {
        const int64_t inner = std::min(kRunRows, first + count - run);
        const Matrix<S> ones{&one, 0, 0}, summands{from + run * columns, columns};
        build.multiply({ones, summands, Matrix<S>{sums}, 1, inner, columns, sizeof(S) == 8, true}, 0, 0, 1);
      }
    });
  }

  // Products wait here until `multiply` runs them together. The reference lasts until the next is added.
  Product<S>& product(Matrix<S> result, int64_t columns, int64_t heads = 1) {
    return products_.emplace_back(Product<S>{result, columns, heads});
  }
  void multiply() { multiply_all(products_, threads), products_.clear(); }

 private:
  S* workspace_;
  std::forward_list<Buffer> buffers_;
  std::vector<Product<S>> products_;
};

}  // namespace fastgat::cpu::layer
