#include "cpu/layer.h"

#include "cpu/attention.h"
#include "cpu/buffer.h"
#include "cpu/features.h"
#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "cpu/threads.h"

namespace fastgat::cpu {
namespace {

// A task sums this many rows one after another, and more would round more.
constexpr int64_t kTaskRows = 128, kRunRows = 16;
// Below this many numbers, waking other threads costs more than a pass.
constexpr int64_t kParallelNumbers = 1 << 15;

bool takes_fast_path(const Layer& layer) {
  const Problem& p = layer.attention;
  return suits_fast_path(p.dtype == DType::kFloat64, p.heads, p.width, p.num_edges, p.by_dst.count,
                         !layer.features);
}

// Where each part of the workspace starts, on a cache line.
struct Workspace {
  int64_t stats, edge_score, sums, size;

  explicit Workspace(const Layer& layer) {
    const Problem& p = layer.attention;
    const int64_t nodes = p.by_dst.count, outputs = nodes * p.heads * p.width;
    const bool has_sums = layer.saves && takes_fast_path(layer) &&
                          is_worth_saving_sums(outputs, 4 * p.width, p.num_edges, nodes, !layer.features);
    stats = round_up(2 * nodes * p.heads, kMaxLanes);  // after the nodes' scores
    edge_score = 2 * stats;
    sums = edge_score + round_up(layer.features ? p.num_edges * p.heads : 0, kMaxLanes);
    size = sums + 2 * outputs * has_sums;
  }
};

template <class S>
class Passes {
 public:
  Passes(const Layer& layer, void* workspace, int threads)
      : layer_(layer),
        in_(layer.in),
        p_(layer.attention),
        nodes_(p_.by_dst.count),
        heads_(p_.heads),
        width_(p_.width),
        row_(heads_ * width_),
        out_row_(layer.averages ? width_ : row_),
        features_(layer.features),
        threads_(threads),
        scores_(static_cast<S*>(workspace)),
        folded_(heads_ * features_) {
    const Workspace at(layer);
    p_.in = views(in_.value, scores_, features_ ? scores_ + at.edge_score : nullptr);
    p_.stats = {scores_ + at.stats, 0, 2 * heads_, heads_};
    if (at.size > at.sums) p_.sums = {scores_ + at.sums, 0, 2 * row_, row_};
    for_edge_matrix([&](int64_t at, int64_t column, int64_t head, int64_t f) {
      folded_[f * heads_ + head] += of(in_.att_edge)[column] * of(in_.edge_matrix)[at];
    });
  }

  void forward(S* out) {
    const NodeScores scores{in_.value, in_.att_src, in_.att_dst, scores_,  nullptr,
                            nodes_,    heads_,      width_,      kIsDouble};
    for_blocks(nodes_, row_,
               [&](int64_t begin, int64_t end) { build_.node_scores(scores, begin, end, nullptr); });
    if (features_) score_edges();
    const Buffer by_head(layer_.averages * nodes_ * row_ * sizeof(S));
    cpu::forward(p_, {}, features(layer_.averages ? by_head.data<S>() : out), takes_fast_path(layer_),
                 threads_);
    if (!layer_.averages && !in_.bias) return;
    S one = 1, share = S(1) / heads_;
    for_blocks(nodes_, row_, [&](int64_t begin, int64_t end) {
      for (int64_t node = begin; node < end && layer_.averages; ++node)
        multiply({&share}, {by_head.data<S>() + node * row_, width_}, {out + node * width_}, 1, heads_,
                 width_);
      if (in_.bias)
        multiply({&one}, {of(in_.bias)}, {out + begin * out_row_, out_row_}, end - begin, 1, out_row_, true);
    });
  }

  void backward(S* d_out, const LayerTensors& grads) {
    S one = 1, share = S(1) / heads_;
    const Buffer by_head(layer_.averages * nodes_ * row_ * sizeof(S));
    for_blocks(layer_.averages * nodes_, row_, [&](int64_t begin, int64_t end) {
      for (int64_t node = begin; node < end; ++node)
        multiply({&share}, {d_out + node * width_}, {by_head.data<S>() + node * row_, width_}, heads_, 1,
                 width_);
    });
    const Buffer d_scores((2 * nodes_ + (features_ ? p_.num_edges : 0)) * heads_ * sizeof(S));
    S* d_edge_score = features_ ? d_scores.data<S>() + 2 * nodes_ * heads_ : nullptr;
    const Gradients of_attention{features(layer_.averages ? by_head.data<S>() : d_out),
                                 {},
                                 views(grads.value, d_scores.data<S>(), d_edge_score)};
    cpu::backward(p_, {}, of_attention, takes_fast_path(layer_), threads_);

    const NodeScores scores{in_.value, in_.att_src, in_.att_dst, d_scores.data(), grads.value,
                            nodes_,    heads_,      width_,      kIsDouble};
    const auto totals =
        sum_blocks(nodes_, row_, 2 * row_ + out_row_, [&](int64_t begin, int64_t end, S* sums) {
          build_.node_scores(scores, begin, end, sums);
          // Short runs round less than one long sum.
          for (int64_t run = begin; run < end && grads.bias; run += kRunRows) {
            multiply({&one}, {d_out + run * out_row_, out_row_}, {sums + 2 * row_}, 1,
                     std::min(kRunRows, end - run), out_row_, true);
          }
        });
    std::copy_n(&totals[0], row_, of(grads.att_src)), std::copy_n(&totals[row_], row_, of(grads.att_dst));
    if (grads.bias) std::copy_n(&totals[2 * row_], out_row_, of(grads.bias));
    if (features_) pass_to_edges(d_edge_score, grads);
  }

 private:
  static constexpr bool kIsDouble = sizeof(S) == 8;
  static S* of(void* tensor) { return static_cast<S*>(tensor); }

  // A score is linear in the features, so a loop's is the mean of its node's other edges' scores.
  void score_edges() {
    const Buffer given((layer_.origin ? layer_.given_edges : 0) * heads_ * sizeof(S));
    S *scores = of(p_.in.edge_term.data), *to = layer_.origin ? given.data<S>() : scores;
    for_blocks(layer_.given_edges, features_ + heads_, [&](int64_t begin, int64_t end) {
      multiply({of(in_.edge_attr) + begin * features_, features_, 1}, {folded_.data(), heads_},
               {to + begin * heads_, heads_}, end - begin, features_, heads_);
    });
    if (layer_.origin) add_loops(p_.by_dst, layer_.origin, heads_, to, scores, threads_);
  }

  void pass_to_edges(S* d_scores, const LayerTensors& grads) {
    std::vector<S> given((layer_.origin ? layer_.given_edges : 0) * heads_), by_head(folded_.size());
    if (layer_.origin) pass_loops_back(p_.by_dst, layer_.origin, heads_, d_scores, given.data(), threads_);
    d_scores = layer_.origin ? given.data() : d_scores;
    for (size_t i = 0; i < folded_.size(); ++i) by_head[i % heads_ * features_ + i / heads_] = folded_[i];
    const auto d_folded = sum_blocks(
        layer_.given_edges, features_ + heads_, folded_.size(), [&](int64_t begin, int64_t end, S* sums) {
          S* own = d_scores + begin * heads_;
          multiply({of(in_.edge_attr) + begin * features_, 1, features_}, {own, heads_}, {sums, heads_},
                   features_, end - begin, heads_);
          if (grads.edge_attr)
            multiply({own, heads_, 1}, {by_head.data(), features_},
                     {of(grads.edge_attr) + begin * features_, features_}, end - begin, heads_, features_);
        });
    std::fill_n(of(grads.att_edge), row_, S(0));
    for_edge_matrix([&](int64_t at, int64_t column, int64_t head, int64_t f) {
      of(grads.edge_matrix)[at] = d_folded[f * heads_ + head] * of(in_.att_edge)[column];
      of(grads.att_edge)[column] += d_folded[f * heads_ + head] * of(in_.edge_matrix)[at];
    });
  }

  // Calls visit(place in edge_matrix, place in att_edge, head, feature).
  template <class F>
  void for_edge_matrix(F visit) const {
    for (int64_t head = 0, at = 0; head < heads_ && features_; ++head) {
      for (int64_t column = head * width_; column < (head + 1) * width_; ++column) {
        for (int64_t f = 0; f < features_; ++f) visit(at++, column, head, f);
      }
    }
  }

  View features(void* data) const { return {data, 0, row_, width_}; }
  Inputs views(void* value, S* node_scores, S* edge_score) const {
    const auto numbers = [&](S* data) { return View{data, 0, heads_, 1}; };
    return {features(value),
            numbers(node_scores),
            numbers(node_scores + nodes_ * heads_),
            {},
            numbers(edge_score)};
  }

  void multiply(Matrix<S> a, Matrix<S> b, Matrix<S> c, int64_t rows, int64_t inner, int64_t columns,
                bool adds = false) const {
    build_.multiply({a, b, c, 1, inner, columns, kIsDouble, adds}, 0, 0, rows);
  }

  template <class F>
  void for_blocks(int64_t rows, int64_t row_size, F f) const {
    parallel_ranges(rows, kTaskRows, rows * row_size < kParallelNumbers ? 1 : threads_, f);
  }
  // The total of what each block adds to `size` sums of its own.
  template <class F>
  std::vector<S> sum_blocks(int64_t rows, int64_t row_size, int64_t size, F f) const {
    const int64_t blocks = divide_up(rows, kTaskRows);
    const Buffer shares(blocks * size * sizeof(S));
    for_blocks(rows, row_size, [&](int64_t begin, int64_t end) {
      S* sums = shares.data<S>() + begin / kTaskRows * size;
      std::fill_n(sums, size, S(0)), f(begin, end, sums);
    });
    std::vector<S> totals(size);
    add_shares(shares.data<S>(), blocks, size, totals.data());
    return totals;
  }

  const Kernels& build_ = kernels();
  const Layer& layer_;
  const LayerTensors& in_;
  Problem p_;
  const int64_t nodes_, heads_, width_, row_, out_row_, features_;
  const int threads_;
  S* const scores_;
  std::vector<S> folded_;  // [F, H]: edge_matrix with att_edge folded in
};

}  // namespace

int64_t workspace_size(const Layer& layer) { return Workspace(layer).size; }

void forward(const Layer& layer, void* workspace, void* out, int threads) {
  if (layer.attention.dtype == DType::kFloat64)
    return Passes<double>(layer, workspace, threads).forward(static_cast<double*>(out));
  Passes<float>(layer, workspace, threads).forward(static_cast<float*>(out));
}

void backward(const Layer& layer, void* workspace, void* d_out, const LayerTensors& grads, int threads) {
  if (layer.attention.dtype == DType::kFloat64)
    return Passes<double>(layer, workspace, threads).backward(static_cast<double*>(d_out), grads);
  Passes<float>(layer, workspace, threads).backward(static_cast<float*>(d_out), grads);
}

}  // namespace fastgat::cpu
