// Random walks.
#pragma once

#include "cpu/interrupt.h"
#include "cpu/sampling/node2vec.h"

namespace fastgat::cpu::sampling {

struct WalkRule {
  int64_t length;
  double p, q;
  uint64_t seed;
};

// Each step waits on two reads from anywhere in memory, so this many walks take turns.
constexpr int kWalkers = 16;

// Runs the walks numbered [first, last), each from start(walk). Calls visit(walk, step, node) for the steps
// from 1 on, then finish(walk, steps taken), which is less than the length at a dead end.
template <class Start, class Visit, class Finish>
void run_walks(const Table table, const WalkRule rule, int64_t first, int64_t last, Start start, Visit visit,
               Finish finish) {
  struct Walker {
    Position at;
    int64_t walk, steps;
    Pick pick;
  };
  const auto begin_walk = [&] {
    const Walker walker{{Random(rule.seed, first), -1, start(first), {}, 0, -1}, first, 0, {}};
    ++first;
    return walker;
  };
  const bool is_biased = rule.p != 1 || rule.q != 1;
  Node2Vec bias(table, rule.p, rule.q);
  Walker walkers[kWalkers];
  int active = 0;
  while (active < kWalkers && first < last) walkers[active++] = begin_walk();

  for (int64_t round = 0; active && !is_interrupted_at(round, 1024); ++round) {
    for (int i = 0; i < active;) {
      Walker& walker = walkers[i];
      const Row row = walker.at.row = table.row(walker.at.node);
      if (walker.steps == rule.length || row.degree == 0) {
        finish(walker.walk, walker.steps);
        walker = first < last ? begin_walk() : walkers[--active];
        continue;
      }
      walker.pick = walker.at.random.pick(row.degree);
      __builtin_prefetch(table.neighbor + row.begin + walker.pick.index);
      if (table.alias) __builtin_prefetch(table.alias + row.begin + walker.pick.index);
      ++i;
    }
    for (int i = 0; i < active; ++i) {
      Walker& walker = walkers[i];
      int32_t next = table.neighbor[walker.at.row.begin + table.resolve(walker.at.row, walker.pick)];
      if (is_biased && (next = bias.decide(walker.at, next)) < 0) continue;
      __builtin_prefetch(table.ptr + next);
      walker.at.move_to(next);
      visit(walker.walk, ++walker.steps, next);
    }
  }
}

// Fills out[count, length + 1], with -1 after a dead end.
void random_walks(const Table& table, const WalkRule& rule, const int32_t* starts, int64_t count,
                  int64_t* out, int threads);

}  // namespace fastgat::cpu::sampling
