// What follows attention in a layer: the mean over heads, the skip, its gate and the bias.
//
// With g = sigmoid(<gate, [joined, skip, joined - skip]>), the gated output is g skip + (1 - g) joined.
#pragma once

#include <cmath>

#include "cpu/layer/context.h"

namespace fastgat::cpu::layer {

template <class S>
class Output {
 public:
  explicit Output(Context<S>& c)
      : c_(c),
        columns_(c.out_row),
        joined_{c.kept(c.at.joined), columns_},
        skip_{c.in.skip.weight ? c.kept(c.at.skip) : c.in.skip.rows, columns_},
        gates_(c.kept(c.at.gates)) {
    if (!c.in.gate) return;
    of_joined_ = c.temporary(columns_), of_skip_ = c.temporary(columns_);
    for (int64_t i = 0; i < columns_; ++i) {
      const S of_difference = c.in.gate[2 * columns_ + i];
      of_joined_[i] = c.in.gate[i] + of_difference, of_skip_[i] = c.in.gate[columns_ + i] - of_difference;
    }
  }

  // Where the skip's projection and attention are to write, so that `forward` has the least to do.
  S* place_of_skip(S* out) const { return gates_ ? skip_.data : out; }
  S* place_of_heads(S* out) const {
    const bool is_taken = c_.in.skip.weight && !gates_;
    return c_.row != columns_ || is_taken ? c_.temporary(c_.num_dst * c_.row) : gates_ ? joined_.data : out;
  }

  void forward(S* by_head, S* result) const {
    const Matrix<S> heads{by_head, c_.row}, out{result, columns_}, joined = gates_ ? joined_ : out;
    if (by_head == result && !skip_.data && !c_.in.bias) return;
    c_.for_blocks(c_.num_dst, c_.row, [&](int64_t first, int64_t rows) {
      const bool has_skip = c_.in.skip.weight && !gates_;
      if (by_head != joined.data) {
        for_heads([&](int64_t own, int64_t shared, int64_t width, S share) {
          c_.scale_rows(joined.from(first, shared), {&share}, heads.from(first, own), rows, width,
                        has_skip || (own && c_.layer.averages));
        });
      }
      if (gates_) {
        apply_gate(out.from(first), first, rows);
      } else if (skip_.data) {
        c_.copy_rows(out.from(first), skip_.from(first), rows, columns_, true);
      }
      if (c_.in.bias) c_.copy_rows(out.from(first), {c_.in.bias}, rows, columns_, true);
    });
  }

  // The gradients of the heads and of the skip. Either may be `d_out` itself.
  std::pair<S*, S*> backward(S* d_out, const LayerTensors<S>& grads) const {
    c_.sum_rows(grads.bias, d_out, c_.num_dst, columns_);
    S *d_joined = d_out, *d_skip = d_out;
    if (gates_) {
      d_joined = c_.temporary(c_.num_dst * columns_), d_skip = c_.temporary(c_.num_dst * columns_);
      pass_through_gate({d_out, columns_}, {d_joined, columns_}, {d_skip, columns_}, grads.gate);
    }
    if (grads.skip.rows) c_.scale_all(grads.skip.rows, 1, d_skip, c_.num_dst, columns_, false);
    if (c_.row == columns_) return {d_joined, d_skip};
    const int64_t size = c_.num_dst * c_.row;
    const Matrix<S> d_heads{c_.width == c_.given_width ? c_.temporary(size) : c_.zeros(size), c_.row};
    c_.for_blocks(c_.num_dst, c_.row, [&](int64_t first, int64_t rows) {
      for_heads([&](int64_t own, int64_t shared, int64_t width, S share) {
        c_.scale_rows(d_heads.from(first, own), {&share}, {d_joined + first * columns_ + shared, columns_},
                      rows, width);
      });
    });
    return {d_heads.data, d_skip};
  }

 private:
  // Calls f(a head's first column, that column in the output, their number, their factor).
  template <class F>
  void for_heads(F f) const {
    if (c_.row == columns_) return f(0, 0, columns_, 1);
    const bool averages = c_.layer.averages;
    for (int64_t head = 0; head < c_.heads; ++head)
      f(head * c_.width, averages ? 0 : head * c_.given_width, c_.given_width,
        averages ? S(1) / c_.heads : 1);
  }

  void apply_gate(Matrix<S> out, int64_t first, int64_t rows) const {
    S *gates = gates_ + first, others[Context<S>::kTaskRows];
    c_.dot_rows(gates, joined_.from(first), {of_joined_}, rows, columns_);
    c_.dot_rows(gates, skip_.from(first), {of_skip_}, rows, columns_, true);
    for (int64_t r = 0; r < rows; ++r) gates[r] = 1 / (1 + std::exp(-gates[r])), others[r] = 1 - gates[r];
    c_.scale_rows(out, {gates, 1}, skip_.from(first), rows, columns_);
    c_.scale_rows(out, {others, 1}, joined_.from(first), rows, columns_, true);
  }

  void pass_through_gate(Matrix<S> d_out, Matrix<S> d_joined, Matrix<S> d_skip, S* d_gate) const {
    S* total = c_.or_temporary(d_gate, 3 * columns_);
    c_.sum_blocks(c_.num_dst, columns_, 3 * columns_, total, [&](int64_t first, int64_t rows, S* sums) {
      S *gates = gates_ + first, others[Context<S>::kTaskRows], d_logits[Context<S>::kTaskRows];
      const Matrix<S> difference = d_joined.from(first);  // borrows d_joined until that is written below
      S minus = -1;
      c_.copy_rows(difference, joined_.from(first), rows, columns_);
      c_.scale_rows(difference, {&minus}, skip_.from(first), rows, columns_, true);
      c_.dot_rows(d_logits, d_out.from(first), difference, rows, columns_);
      for (int64_t r = 0; r < rows; ++r) others[r] = 1 - gates[r], d_logits[r] *= -gates[r] * others[r];
      for (const Matrix<S>& part : {joined_.from(first), skip_.from(first), difference})
        c_.scale_rows({sums}, {d_logits, 1}, part, rows, columns_, true), sums += columns_;
      const auto pass = [&](Matrix<S> to, S* shares, S* of_gate) {
        c_.scale_rows(to.from(first), {shares, 1}, d_out.from(first), rows, columns_);
        c_.scale_rows(to.from(first), {d_logits, 1}, {of_gate}, rows, columns_, true);
      };
      pass(d_joined, others, of_joined_), pass(d_skip, gates, of_skip_);
    });
  }

  Context<S>& c_;
  const int64_t columns_;
  const Matrix<S> joined_, skip_;  // absent where they are added into the output at once
  S* const gates_;
  S *of_joined_, *of_skip_;  // the gate's weights, with those of the difference folded in
};

}  // namespace fastgat::cpu::layer
