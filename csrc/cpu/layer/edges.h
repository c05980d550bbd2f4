// A layer's graph, and the share of its edges' features in each score.
#pragma once

#include <numeric>

#include "cpu/features.h"
#include "cpu/layer/context.h"

namespace fastgat::cpu::layer {

// GAT's scores <att, matrix x> [rows, H]. With att folded into the matrix, x is never projected.
template <class S>
class FoldedScores {
 public:
  // `matrix` is [H, D, F], and `x` is [rows, F].
  FoldedScores(Context<S>& c, S* att, S* matrix, Matrix<S> x, int64_t rows)
      : c_(c), att_(att), matrix_(matrix), x_(x), rows_(rows), features_(x.row_stride) {
    const Matrix<S> vectors{att, 0, 1, c.width}, by_head{matrix, features_, 1, c.width * features_};
    folded = {c.temporary(c.heads * features_), features_};
    const Matrix<S> rows_of_heads{folded.data, 0, 1, features_};
    c.build.multiply({vectors, by_head, rows_of_heads, c.heads, c.width, features_, sizeof(S) == 8}, 0, 0, 1);
  }

  // `find` and `start_backward` only queue a product, which the caller runs with `Context::multiply`.
  void find(S* scores) const {
    c_.product({scores, c_.heads}, c_.heads).plus(x_, folded.transposed(), rows_, features_);
  }
  void start_backward(S* d_scores) {
    d_folded_ = c_.temporary(c_.heads * features_);
    c_.product({d_folded_, features_}, features_).plus({d_scores, 1, c_.heads}, x_, c_.heads, rows_);
  }

  void finish_backward(S* d_att, S* d_matrix) const {
    for (int64_t head = 0; head < c_.heads; ++head) {
      const int64_t first = head * c_.width;
      const Matrix<S> d_folded{d_folded_ + head * features_};
      if (d_att)
        c_.dot_rows(d_att + first, {matrix_ + first * features_, features_}, d_folded, c_.width, features_);
      if (d_matrix)
        c_.scale_rows({d_matrix + first * features_, features_}, {att_ + first, 1}, d_folded, c_.width,
                      features_);
    }
  }

  Matrix<S> folded;  // [H, F]. The gradient of x is that of the scores times this

 private:
  Context<S>& c_;
  S *const att_, *const matrix_, *d_folded_ = nullptr;
  const Matrix<S> x_;
  const int64_t rows_, features_;
};

// The sorted edges, and per-edge rows on their way between the caller's order and the graph's.
template <class S>
class Edges {
 public:
  Edges(Context<S>& c, bool needs_sources)
      : by_dst(c.layer.attention.by_dst),
        by_src(c.layer.attention.by_src),
        c_(c),
        given_(c.layer.edges.count),
        origin_(c.layer.origin) {
    if (!c.layer.edges.ids) return;
    const auto place = [&](Rows& rows) {
      int32_t* ptr = c.template temporary<int32_t>(rows.count + 1 + 2 * c.num_edges);
      const SortedEdges sorted{ptr, ptr + rows.count + 1, ptr + rows.count + 1 + c.num_edges};
      rows = {sorted.ptr, sorted.neighbor, sorted.edge, rows.count};
      return sorted;
    };
    int32_t* origin = c.features && has_new_loops() ? c.template temporary<int32_t>(c.num_edges) : nullptr;
    sort_edges(c.layer.edges, place(by_dst), needs_sources ? place(by_src) : SortedEdges{}, origin,
               c.threads);
    origin_ = origin;
  }

  bool has_new_loops() const { return c_.layer.edges.self_loops; }

  // Where to put rows in the caller's order, from which `add_loops` fills `in_graph`.
  S* given_for(S* in_graph, int64_t columns) const {
    return has_new_loops() ? c_.temporary(given_ * columns) : in_graph;
  }
  void add_loops(S* given, S* in_graph, int64_t columns) const {
    if (has_new_loops()) cpu::add_loops(by_dst, origin_, columns, given, in_graph, c_.threads);
  }
  void pass_loops_back(S* d_in_graph, S* d_given, int64_t columns) const {
    if (!has_new_loops()) return;
    std::fill_n(d_given, given_ * columns, S(0));
    cpu::pass_loops_back(by_dst, origin_, columns, d_in_graph, d_given, c_.threads);
  }

  Rows by_dst, by_src;

 private:
  Context<S>& c_;
  const int64_t given_;
  const int32_t* origin_;
};

// The dot product's edge_matrix, applied on the targets: see `Projected` in fastgat/backends/interface.py.
template <class S>
class EdgesOnTargets {
 public:
  explicit EdgesOnTargets(Context<S>& c)
      : c_(c),
        matrix_{c.in.edge_matrix, c.features, 1, c.width * c.features},
        query_(c.kept(c.at.attr_query)),
        sums_(c.kept(c.at.attr_sums)) {}

  Projected before_attention(S* query) const {
    onto_features(query, query_), scale(query_);
    return {view(query_), view(sums_), {}, {}, c_.features};
  }
  void after_attention(S* by_head) const { add_from_features(sums_, by_head), c_.multiply(); }

  Projected before_backward(S* d_heads) {
    S* d_sums = c_.temporary(size());
    d_query_ = c_.temporary(size());
    onto_features(d_heads, d_sums);
    return {view(query_), {}, view(d_sums), view(d_query_), c_.features};
  }
  void after_backward(S* query, S* d_heads, S* d_query, S* d_matrix) const {
    scale(d_query_), add_from_features(d_query_, d_query);
    if (d_matrix) {
      c_.product({d_matrix, c_.features, 1, matrix_.head_stride}, c_.features, c_.heads)
          .plus(of_channels(query).transposed(), of_features(d_query_), c_.width, c_.num_dst)
          .plus(of_channels(d_heads).transposed(), of_features(sums_), c_.width, c_.num_dst);
    }
    c_.multiply();
  }

 private:
  int64_t size() const { return c_.num_dst * c_.heads * c_.features; }
  Matrix<S> of_channels(S* rows) const { return {rows, c_.row, 1, c_.width}; }
  Matrix<S> of_features(S* rows) const { return {rows, c_.heads * c_.features, 1, c_.features}; }
  View view(S* rows) const { return {rows, 0, c_.heads * c_.features, c_.features}; }

  void scale(S* rows) const {
    c_.scale_all(rows, c_.layer.attention.scale, rows, c_.num_dst, c_.heads * c_.features, false);
  }
  void onto_features(S* rows, S* result) const {
    c_.product(of_features(result), c_.features, c_.heads)
        .plus(of_channels(rows), matrix_, c_.num_dst, c_.width);
    c_.multiply();
  }
  void add_from_features(S* rows, S* total) const {
    c_.product(of_channels(total), c_.width, c_.heads)
        .plus(of_features(rows), matrix_.transposed(), c_.num_dst, c_.features)
        .adds = true;
  }

  Context<S>& c_;
  const Matrix<S> matrix_;
  S *const query_, *const sums_, *d_query_ = nullptr;
};

// The same matrix applied on the edges, for wide features. Each edge is then a source of its own.
template <class S>
class EdgesAsSources {
 public:
  EdgesAsSources(Context<S>& c, const Edges<S>& edges)
      : keys(c.kept(c.at.edge_sources)), values(keys + c.num_edges * c.row), c_(c), edges_(edges) {}

  // Fills `keys` and `values`. `attr` is in the order of the graph's edges.
  void find(S* attr, S* key, S* value) const {
    c_.product({values, c_.row}, c_.row)
        .plus({attr, c_.features}, {c_.in.edge_matrix, 1, c_.features}, c_.num_edges, c_.features);
    c_.multiply();
    const Rows& rows = edges_.by_dst;
    c_.for_blocks(c_.num_edges, c_.row, [&](int64_t first, int64_t count) {
      for (int64_t slot = first; slot < first + count; ++slot) {
        const int64_t edge = rows.edge[slot] * c_.row, source = rows.neighbor[slot] * c_.row;
        c_.copy_rows({keys + edge}, {values + edge}, 1, c_.row);
        c_.copy_rows({keys + edge}, {key + source}, 1, c_.row, true);
        c_.copy_rows({values + edge}, {value + source}, 1, c_.row, true);
      }
    });
  }

  Rows by_dst() const { return {edges_.by_dst.ptr, edges_.by_dst.edge, edges_.by_dst.edge, c_.num_dst}; }
  Rows by_src() const {
    int32_t *numbers = c_.template temporary<int32_t>(c_.num_edges + 1),
            *targets = c_.template temporary<int32_t>(c_.num_edges);
    std::iota(numbers, numbers + c_.num_edges + 1, 0);
    const Rows& rows = edges_.by_dst;
    for (int64_t target = 0; target < rows.count; ++target) {
      for (int64_t slot = rows.ptr[target]; slot < rows.ptr[target + 1]; ++slot)
        targets[rows.edge[slot]] = target;
    }
    return {numbers, targets, numbers, c_.num_edges};
  }

  // Each source's sum of its edges' gradients.
  void add_up(S* of_edges, S* of_sources) const {
    const Rows& rows = edges_.by_src;
    c_.for_blocks(c_.num_src, c_.row, [&](int64_t first, int64_t count) {
      std::fill_n(of_sources + first * c_.row, count * c_.row, S(0));
      for (int64_t source = first; source < first + count; ++source) {
        for (int64_t slot = rows.ptr[source]; slot < rows.ptr[source + 1]; ++slot)
          c_.copy_rows({of_sources + source * c_.row}, {of_edges + rows.edge[slot] * c_.row}, 1, c_.row,
                       true);
      }
    });
  }
  // Finds the gradients of edge_attr and edge_matrix, where wanted. It overwrites `d_keys`.
  void pass_back(S* attr, S* d_keys, S* d_values, S* d_attr, S* d_matrix) const {
    const int64_t features = c_.features;
    const Matrix<S> d_rows{d_keys, c_.row};
    c_.scale_all(d_keys, 1, d_values, c_.num_edges, c_.row, true);
    if (d_attr)
      c_.product({d_attr, features}, features)
          .plus(d_rows, {c_.in.edge_matrix, features}, c_.num_edges, c_.row);
    if (d_matrix)
      c_.product({d_matrix, features}, features)
          .plus(d_rows.transposed(), {attr, features}, c_.row, c_.num_edges);
    c_.multiply();
  }

  S *const keys, *const values;  // [E, H, D]

 private:
  Context<S>& c_;
  const Edges<S>& edges_;
};

}  // namespace fastgat::cpu::layer
