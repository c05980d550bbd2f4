// node2vec's second-order step. Having come from t, a walk takes an edge to x in proportion to its weight
// times 1/p if x is t, 1 if there is an edge from t to x, and 1/q otherwise.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/sampling/table.h"

namespace fastgat::cpu::sampling {

// Where a walk stands.
struct Position {
  Random random;
  int32_t previous, node;  // previous is -1 at the start
  Row row;
  int32_t rejections;   // of this step
  double return_share;  // the share of the row's weight that leads back, or -1 until it is looked up

  void move_to(int32_t next) {
    previous = node;
    node = next;
    rejections = 0;
    return_share = -1;
  }
};

// Needs a table whose rows list distinct neighbours in ascending order.
class Node2Vec {
 public:
  Node2Vec(const Table& table, double p, double q)
      : table_(table),
        back_(1 / p),
        far_(1 / q),
        floor_(std::min(1.0, far_)),
        ceiling_(std::max(1.0, far_)),
        excess_(std::max(0.0, back_ - ceiling_)) {}

  // One trial of rejection sampling, from a `candidate` drawn by weight alone: the next node, or -1.
  // An accepted trial has the exact distribution, and so has the scan that ends a long run of rejections.
  int32_t decide(Position& at, int32_t candidate) {
    if (at.previous < 0 || at.row.degree == 1) return candidate;
    // The part of 1/p above the ceiling gets an area of its own, so that a small p rejects nothing more.
    double area = 0;
    if (excess_ > 0) {
      area = excess_ * (at.return_share >= 0 ? at.return_share : table_.weight ? 1.0 : 1.0 / at.row.degree);
    }
    const double height = at.random.uniform() * (ceiling_ + area);
    if (height >= ceiling_) {
      if (at.return_share < 0) at.return_share = share_of_return(at);
      if (height - ceiling_ < excess_ * at.return_share) return at.previous;
    } else if (candidate == at.previous) {
      if (height < back_) return candidate;
    } else if (height < floor_ || (find(table_.row(at.previous), candidate) >= 0) == (far_ < 1)) {
      return candidate;
    }
    return ++at.rejections > kFreeRejections && at.rejections > scan_cost(at) ? scan(at) : -1;
  }

 private:
  static constexpr int32_t kFreeRejections = 3;
  // A binary search costs about as much as this many steps of a merge.
  static constexpr int64_t kStepsPerSearch = 12;

  // The slot of `node` in a row that is not empty, or -1. The search has no branch to mispredict.
  int32_t find(Row row, int32_t node) const {
    const int32_t* first = table_.neighbor + row.begin;
    for (int32_t count = row.degree; count > 1; count -= count / 2) {
      first = first[count / 2] <= node ? first + count / 2 : first;
    }
    return *first == node ? int32_t(first - table_.neighbor) : -1;
  }

  double share_of_return(const Position& at) const {
    const int32_t slot = find(at.row, at.previous);
    if (slot < 0) return 0;
    return table_.weight ? table_.weight[slot] / table_.total[at.node] : 1.0 / at.row.degree;
  }

  // The cost of `scan`, counted in trials. Scanning once the rejections have cost as much is never far from
  // the cheaper of the two methods.
  int64_t scan_cost(const Position& at) const {
    const int64_t here = at.row.degree, there = table_.row(at.previous).degree;
    const int64_t matching = std::min(std::min(here, there), (here + there) / kStepsPerSearch);
    return matching + (table_.weight ? here / kStepsPerSearch : 0);
  }

  void list_near_slots(const Position& at);
  int32_t scan(Position& at);

  const Table table_;
  const double back_, far_, floor_, ceiling_, excess_;
  std::vector<int32_t> near_;
};

}  // namespace fastgat::cpu::sampling
