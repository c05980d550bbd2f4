// The passes over features that stand around attention in a layer.
#pragma once

#include <vector>

#include "common/problem.h"

namespace fastgat::cpu {

// The entries of a matrix that are not zero, found in one pass.
class NonZeros {
 public:
  // The matrix holds floats of `size` bytes, and its rows are `stride` bytes apart.
  NonZeros(const char* matrix, int64_t size, int64_t rows, int64_t columns, int64_t stride, int64_t limit,
           int threads);

  // -1 if there are more than the limit.
  int64_t count() const { return count_; }
  // Row by row: their columns and then their rows as entries [2, count], and their values.
  void write(int32_t* entries, char* values, int threads) const;

 private:
  struct Block {
    std::vector<int32_t> columns, rows;
    std::vector<char> values;
    int64_t first;
  };
  std::vector<Block> blocks_;
  int64_t size_, count_ = 0;
};

// The features [E, F] of a graph whose loops were replaced. An edge gets its row `origin` of `given`, and a
// new loop the mean over its node's other incoming edges, or zeros.
template <class S>
void add_loops(const Rows& by_dst, const int32_t* origin, int64_t features, const S* given, S* out,
               int threads);

// The gradient of `add_loops`. `d_given` must come as zeros, which the rows of the dropped loops keep.
template <class S>
void pass_loops_back(const Rows& by_dst, const int32_t* origin, int64_t features, const S* d_out, S* d_given,
                     int threads);

}  // namespace fastgat::cpu
