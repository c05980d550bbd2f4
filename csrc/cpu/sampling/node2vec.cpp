#include "cpu/sampling/node2vec.h"

namespace fastgat::cpu::sampling {

// Lists, in order, the slots of the current row that lead to the previous node or to one of its neighbours.
void Node2Vec::list_near_slots(const Position& at) {
  const Row here = at.row, there = table_.row(at.previous);
  const int32_t* neighbor = table_.neighbor;
  const int32_t here_end = here.begin + here.degree, there_end = there.begin + there.degree;
  near_.clear();
  if (there.degree * kStepsPerSearch < here.degree) {
    for (int32_t other = there.begin; other < there_end; ++other) {
      if (const int32_t slot = find(here, neighbor[other]); slot >= 0) near_.push_back(slot);
    }
  } else if (here.degree * kStepsPerSearch < there.degree) {
    for (int32_t slot = here.begin; slot < here_end; ++slot) {
      if (find(there, neighbor[slot]) >= 0) near_.push_back(slot);
    }
  } else {
    for (int32_t slot = here.begin, other = there.begin; slot < here_end && other < there_end;) {
      const int32_t a = neighbor[slot], b = neighbor[other];
      if (a == b) near_.push_back(slot);
      slot += a <= b;
      other += b <= a;
    }
  }
  if (const int32_t slot = find(here, at.previous); slot >= 0) {
    const auto place = std::lower_bound(near_.begin(), near_.end(), slot);
    if (place == near_.end() || *place != slot) near_.insert(place, slot);
  }
}

// Draws the step outright. The near slots cut the row into runs of one bias each: it draws a run, then a
// slot.
int32_t Node2Vec::scan(Position& at) {
  list_near_slots(at);
  const auto mass = [&](int32_t begin, int32_t end) -> double {
    if (!table_.weight) return end - begin;
    double sum = 0;
    for (int32_t slot = begin; slot < end; ++slot) sum += table_.weight[slot];
    return sum / table_.total[at.node];
  };
  const auto for_each_run = [&](auto f) {
    int32_t begin = at.row.begin;
    for (const int32_t slot : near_) {
      f(begin, slot, far_);
      f(slot, slot + 1, table_.neighbor[slot] == at.previous ? back_ : 1.0);
      begin = slot + 1;
    }
    f(begin, at.row.begin + at.row.degree, far_);
  };

  double left = 0;
  for_each_run([&](int32_t begin, int32_t end, double bias) { left += bias * mass(begin, end); });
  left *= at.random.uniform();
  int32_t slot = 0, last = 0;
  for_each_run([&](int32_t begin, int32_t end, double bias) {
    if (left < 0 || begin == end) return;
    slot = begin;
    last = end - 1;
    left -= bias * mass(begin, end);
  });

  if (!table_.weight) return table_.neighbor[slot + at.random.pick(last + 1 - slot).index];
  left = at.random.uniform() * mass(slot, last + 1);
  while (slot < last && (left -= mass(slot, slot + 1)) >= 0) ++slot;
  return table_.neighbor[slot];
}

}  // namespace fastgat::cpu::sampling
