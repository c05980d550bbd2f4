#include <optional>

#include "cpu/layer/edges.h"
#include "cpu/layer/output.h"

namespace fastgat::cpu {
namespace layer {
namespace {

template <class S>
class Passes {
 public:
  Passes(const Layer& layer, void* workspace, int threads, bool is_backward)
      : c_(layer, workspace, threads), in_(c_.in), edges_(c_, is_backward), output_(c_), p_(layer.attention) {
    for_padded(in_, in_, [&](S*& tensor, S*, int64_t heads, int64_t inner) {
      S* given = std::exchange(tensor, c_.zeros(heads * c_.width * inner));
      c_.copy_rows({tensor, c_.width * inner}, {given, c_.given_width * inner}, heads,
                   c_.given_width * inner);
    });
    value_ = in_.value.weight ? c_.kept(c_.at.value) : in_.value.rows;
    key_ = in_.key.weight ? c_.kept(c_.at.key) : in_.key.rows ? in_.key.rows : value_;
    query_ = in_.query.weight ? c_.kept(c_.at.query) : in_.query.rows ? in_.query.rows : value_;
    if (is_gat() && in_.query.weight)
      of_targets_.emplace(c_, in_.att_dst, in_.query.weight, c_.x_dst(), c_.num_dst);
    if (is_gat() && c_.features)
      of_edges_.emplace(c_, in_.att_edge, in_.edge_matrix, Matrix<S>{in_.edge_attr, c_.features},
                        layer.edges.count);
    if (layer.on_edges) as_sources_.emplace(c_, edges_);
    if (c_.score == kDot && c_.features && !as_sources_) on_targets_.emplace(c_);
  }

  void forward(S* out) {
    project(in_.value, c_.x_src(), value_, c_.num_src, c_.row);
    project(in_.key, c_.x_src(), key_, c_.num_src, c_.row);
    if (!is_gat()) project(in_.query, c_.x_dst(), query_, c_.num_dst, c_.row);
    project(in_.skip, c_.x_dst(), output_.place_of_skip(out), c_.num_dst, c_.out_row);
    if (of_targets_) of_targets_->find(c_.kept(c_.at.dst_scores));
    S* per_edge = find_per_edge();
    if (is_gat()) {
      if (!in_.att_dst) std::fill_n(c_.kept(c_.at.dst_scores), c_.num_dst * c_.heads, S(0));
      const NodeScores scores = node_scores(c_.kept(c_.at.node_scores), nullptr);
      c_.for_blocks(c_.num_src, c_.row, [&](int64_t first, int64_t rows) {
        c_.build.node_scores(scores, first, first + rows, nullptr);
      });
    }
    describe_attention(per_edge);
    if (on_targets_) p_.projected = on_targets_->before_attention(query_);
    if (as_sources_) as_sources_->find(per_edge, key_, p_.in.value.row<S>(0, 0)), attend_to_edges();
    S* by_head = output_.place_of_heads(out);
    cpu::forward(p_, edge_key(nullptr), features(by_head), c_.is_fast, c_.threads);
    if (on_targets_) on_targets_->after_attention(by_head);
    output_.forward(by_head, out);
  }

  void backward(S* d_out, LayerTensors<S> wanted) {
    LayerTensors<S> grads = wanted;
    for_padded(grads, wanted, [&](S*& grad, S*, int64_t heads, int64_t inner) {
      grad = c_.temporary(heads * c_.width * inner);
    });
    const auto [d_heads, d_skip] = output_.backward(d_out, grads);
    describe_attention(c_.at.edges < 0 ? find_per_edge() : c_.kept(c_.at.edges));
    Gradients d{features(d_heads)};
    S* d_value = c_.or_temporary(grads.value.rows, c_.num_src * c_.row);
    d.in.value = features(d_value);
    const auto [d_key, d_query] = is_gat() ? pass_to_scores(d, grads) : pass_to_channels(d, grads);

    // Each projection adds a term to the gradient of its input.
    Product<S> d_x_src{{grads.x_src, c_.layer.in_src}, c_.layer.in_src};
    Product<S> d_x_dst{{grads.x_dst, c_.layer.in_dst}, c_.layer.in_dst};
    Product<S>& of_targets = in_.x_dst ? d_x_dst : d_x_src;
    pass_back(in_.value, grads.value, c_.x_src(), {d_value, c_.row}, c_.num_src, d_x_src);
    pass_back(in_.key, grads.key, c_.x_src(), {d_key, c_.row}, c_.num_src, d_x_src);
    // A `Product`'s first term must cover all its rows, so an empty term stands in where there is none yet.
    if (!d_x_src.count) d_x_src.plus({}, {}, c_.num_src, 0);
    if (of_targets_) {
      of_targets.plus({d_query, c_.heads}, of_targets_->folded, c_.num_dst, c_.heads);
    } else {
      pass_back(in_.query, grads.query, c_.x_dst(), {d_query, c_.row}, c_.num_dst, of_targets);
    }
    pass_back(in_.skip, grads.skip, c_.x_dst(), {d_skip, c_.out_row}, c_.num_dst, of_targets);
    if (!d_x_dst.count) d_x_dst.plus({}, {}, c_.num_dst, 0);
    for (const Product<S>* d_x : {&d_x_src, &d_x_dst}) {
      if (d_x->result.data) c_.product({}, 0) = *d_x;
    }
    c_.multiply();

    if (of_targets_) of_targets_->finish_backward(grads.att_dst, grads.query.weight);
    if (of_edges_) of_edges_->finish_backward(grads.att_edge, grads.edge_matrix);
    for_padded(grads, wanted, [&](S*& grad, S* given, int64_t heads, int64_t inner) {
      c_.copy_rows({given, c_.given_width * inner}, {grad, c_.width * inner}, heads, c_.given_width * inner);
    });
  }

 private:
  bool is_gat() const { return c_.score == kAdditive; }
  View features(S* data) const { return {data, 0, c_.row, c_.width}; }
  View numbers(S* data) const { return {data, 0, c_.heads, 1}; }

  // If heads are padded, calls f(tensor, the same member of `twins`, heads, inner) on each of `tensors` that
  // has the shape [heads, D, inner].
  template <class F>
  void for_padded(LayerTensors<S>& tensors, const LayerTensors<S>& twins, F f) const {
    if (c_.width == c_.given_width) return;
    const auto visit = [&](S*& tensor, S* twin, int64_t rows, int64_t inner) {
      if (tensor) f(tensor, twin, rows * c_.heads, inner);
    };
    const auto visit_all = [&](Projection<S>& p, const Projection<S>& twin, int64_t rows, Matrix<S> x) {
      visit(p.weight, twin.weight, 1, x.row_stride), visit(p.bias, twin.bias, 1, 1);
      visit(p.rows, twin.rows, rows, 1);
    };
    visit_all(tensors.value, twins.value, c_.num_src, c_.x_src());
    visit_all(tensors.key, twins.key, c_.num_src, c_.x_src());
    visit_all(tensors.query, twins.query, c_.num_dst, c_.x_dst());
    visit(tensors.att, twins.att, 1, 1), visit(tensors.att_dst, twins.att_dst, 1, 1);
    visit(tensors.att_edge, twins.att_edge, 1, 1),
        visit(tensors.edge_matrix, twins.edge_matrix, 1, c_.features);
  }

  void project(const Projection<S>& p, Matrix<S> x, S* result, int64_t rows, int64_t columns) {
    const int64_t inner = x.row_stride;
    if (p.weight)
      c_.product({result, columns}, columns).plus(x, {p.weight, 1, inner}, rows, inner).bias = p.bias;
  }

  void pass_back(const Projection<S>& p, const Projection<S>& grads, Matrix<S> x, Matrix<S> d_rows,
                 int64_t rows, Product<S>& d_x) {
    if (!p.weight) return;
    const int64_t inner = x.row_stride, columns = d_rows.row_stride;
    d_x.plus(d_rows, {p.weight, inner}, rows, columns);
    if (grads.weight) c_.product({grads.weight, inner}, inner).plus(d_rows.transposed(), x, columns, rows);
    c_.sum_rows(grads.bias, d_rows.data, rows, columns);
  }

  // Runs the waiting products. Returns GAT's edge scores, or else edge_attr, in the order of the graph.
  S* find_per_edge() {
    const int64_t columns = is_gat() ? c_.heads : c_.features;
    const bool is_new = of_edges_ || (c_.features && edges_.has_new_loops());
    S *given = in_.edge_attr,
      *rows = is_new ? c_.or_temporary(c_.kept(c_.at.edges), c_.num_edges * columns) : given;
    // A score is linear in the features, so a loop's is the mean of its node's other edges' scores.
    if (of_edges_) of_edges_->find(given = edges_.given_for(rows, columns));
    c_.multiply();
    if (is_new) edges_.add_loops(given, rows, columns);
    return rows;
  }

  // The kernel always finds two scores for each value. If the targets' scores come from elsewhere, the second
  // repeats the first, and nothing reads it.
  NodeScores node_scores(S* scores, S* d_value) const {
    S* att_dst = c_.at.dst_scores < 0 ? in_.att_dst : in_.att;
    return {value_, in_.att, att_dst, scores, d_value, c_.num_src, c_.heads, c_.width, sizeof(S) == 8};
  }

  // Applies the values' dropout, if there is any. `to` may be `from`, or null for new memory.
  S* drop_values(S* from, S* to) {
    if (!c_.layer.value_dropout.seed) return from;
    to = c_.or_temporary(to, c_.num_src * c_.row);
    parallel_ranges(c_.num_src * c_.row, 1 << 16, c_.threads, [&](int64_t begin, int64_t end) {
      c_.build.drop_elements(p_.dtype, from, to, begin, end, c_.layer.value_dropout);
    });
    return to;
  }

  void describe_attention(S* per_edge) {
    p_.by_dst = edges_.by_dst, p_.by_src = edges_.by_src, p_.width = c_.width;
    p_.in.value = features(drop_values(value_, nullptr));
    p_.stats = {c_.kept(c_.at.stats), 0, 2 * c_.heads, c_.heads};
    p_.sums = {c_.kept(c_.at.sums), 0, 2 * c_.row, c_.row};
    if (is_gat()) {
      S* scores = c_.kept(c_.at.node_scores);
      p_.in.src = numbers(scores), p_.in.edge_term = numbers(per_edge);
      p_.in.dst = numbers(c_.at.dst_scores < 0 ? scores + c_.num_src * c_.heads : c_.kept(c_.at.dst_scores));
    } else {
      p_.channels = c_.width, p_.in.src = features(key_), p_.in.dst = features(query_);
      p_.in.att = {in_.att, 0, c_.width, 1}, p_.in.edge_attr = {per_edge, 0, c_.features, 1};
    }
  }

  GivenKey edge_key(S* gradient) const {
    return c_.score == kGatv2 && c_.features ? GivenKey{in_.edge_matrix, gradient, c_.width, c_.features}
                                             : GivenKey{};
  }

  // Turns `describe_attention`'s problem into one whose sources are the edges.
  void attend_to_edges() {
    p_.by_dst = as_sources_->by_dst(), p_.in.edge_attr = {};
    p_.in.src = features(as_sources_->keys), p_.in.value = features(as_sources_->values);
  }

  void attend_backward(const Gradients& d, S* d_edge_matrix) {
    S* d_value = d.in.value.row<S>(0, 0);
    if (as_sources_) {
      S *attr = p_.in.edge_attr.row<S>(0, 0), *d_attr = d.in.edge_attr.row<S>(0, 0);
      S *d_keys = c_.temporary(c_.num_edges * c_.row), *d_values = c_.temporary(c_.num_edges * c_.row);
      attend_to_edges(), p_.by_src = as_sources_->by_src();
      cpu::backward(p_, {}, {d.out, {}, {features(d_values), features(d_keys), d.in.dst}}, false, c_.threads);
      as_sources_->add_up(d_keys, d.in.src.row<S>(0, 0)), as_sources_->add_up(d_values, d_value);
      as_sources_->pass_back(attr, d_keys, d_values, d_attr, d_edge_matrix);
    } else {
      cpu::backward(p_, edge_key(d_edge_matrix), d, c_.is_fast, c_.threads);
    }
    drop_values(d_value, d_value);
  }

  // Attention's backward for GAT. Returns null, since GAT has no keys, and the gradient of the targets'
  // scores.
  std::pair<S*, S*> pass_to_scores(Gradients d, const LayerTensors<S>& grads) {
    const int64_t size = c_.num_src * c_.heads;
    S *d_scores = c_.temporary(2 * size),
      *d_edges = of_edges_ ? c_.temporary(c_.num_edges * c_.heads) : nullptr;
    const bool is_shared = c_.at.dst_scores < 0;
    S* d_dst = is_shared ? d_scores + size : c_.temporary(c_.num_dst * c_.heads);
    std::fill(d_scores + size + is_shared * c_.num_dst * c_.heads, d_scores + 2 * size, S(0));
    d.in.src = numbers(d_scores), d.in.dst = numbers(d_dst), d.in.edge_term = numbers(d_edges);
    attend_backward(d, nullptr);

    const NodeScores scores = node_scores(d_scores, d.in.value.row<S>(0, 0));
    S* d_att = c_.temporary(2 * c_.row);
    c_.sum_blocks(c_.num_src, c_.row, 2 * c_.row, d_att, [&](int64_t first, int64_t rows, S* sums) {
      c_.build.node_scores(scores, first, first + rows, sums);
    });
    if (grads.att) std::copy_n(d_att, c_.row, grads.att);
    if (grads.att_dst && is_shared) std::copy_n(d_att + c_.row, c_.row, grads.att_dst);
    if (of_targets_) of_targets_->start_backward(d_dst);
    if (of_edges_) {
      S* d_given = edges_.given_for(d_edges, c_.heads);
      edges_.pass_loops_back(d_edges, d_given, c_.heads);
      of_edges_->start_backward(d_given);
      if (grads.edge_attr) {
        c_.product({grads.edge_attr, c_.features}, c_.features)
            .plus({d_given, c_.heads}, of_edges_->folded, c_.layer.edges.count, c_.heads);
      }
    }
    return {nullptr, d_dst};
  }

  // The same for a score with channels. Returns the gradients of the keys and of the queries.
  std::pair<S*, S*> pass_to_channels(Gradients d, const LayerTensors<S>& grads) {
    S *d_heads = d.out.row<S>(0, 0), *d_value = d.in.value.row<S>(0, 0);
    S* d_key = c_.or_temporary(grads.key.rows, c_.num_src * c_.row);
    S* d_query = c_.or_temporary(grads.query.rows, c_.num_dst * c_.row);
    S* d_attr = grads.edge_attr && edges_.has_new_loops() ? c_.temporary(c_.num_edges * c_.features)
                                                          : grads.edge_attr;
    d.in.src = features(d_key), d.in.dst = features(d_query), d.in.edge_attr = {d_attr, 0, c_.features, 1};
    if (in_.att) d.in.att = {c_.or_temporary(grads.att, c_.row), 0, c_.width, 1};
    if (on_targets_) p_.projected = on_targets_->before_backward(d_heads);
    attend_backward(d, grads.edge_matrix);
    if (on_targets_) on_targets_->after_backward(query_, d_heads, d_query, grads.edge_matrix);
    if (d_attr) edges_.pass_loops_back(d_attr, grads.edge_attr, c_.features);
    if (!in_.key) c_.scale_all(d_value, 1, d_key, c_.num_src, c_.row, true);
    if (!in_.query) c_.scale_all(d_value, 1, d_query, c_.num_dst, c_.row, true);
    return {d_key, d_query};
  }

  Context<S> c_;
  LayerTensors<S>& in_;
  const Edges<S> edges_;
  const Output<S> output_;
  Problem p_;
  S *value_, *key_, *query_;  // [rows, H, D]. The last two are the values unless they have a projection
  std::optional<FoldedScores<S>> of_targets_, of_edges_;
  std::optional<EdgesOnTargets<S>> on_targets_;
  std::optional<EdgesAsSources<S>> as_sources_;
};

template <class F>
void with_sum_type(const Layer& layer, F f) {
  layer.attention.dtype == DType::kFloat64 ? f(0.0) : f(0.0f);
}

}  // namespace
}  // namespace layer

int64_t workspace_size(const Layer& layer) { return layer::Workspace(layer).size; }

void forward(const Layer& given, void* workspace, void* out, int threads) {
  layer::with_sum_type(given, [&](auto zero) {
    using S = decltype(zero);
    layer::Passes<S>(given, workspace, threads, false).forward(static_cast<S*>(out));
  });
}

void backward(const Layer& given, void* workspace, void* d_out, const LayerAddresses& grads, int threads) {
  layer::with_sum_type(given, [&](auto zero) {
    using S = decltype(zero);
    layer::Passes<S>(given, workspace, threads, true)
        .backward(static_cast<S*>(d_out), layer::typed<S>(grads));
  });
}

}  // namespace fastgat::cpu
