// Several matrix products as one parallel loop. Their bits do not depend on the number of threads.
#pragma once

#include <vector>

#include "cpu/matrix.h"

namespace fastgat::cpu {

// result = the sum of its terms' a b, plus the bias in every row, plus with `adds` what it held before.
template <class S>
struct Product {
  // A term with fewer rows than the result adds to the first ones. The first term has all.
  struct Term {
    Matrix<S> a, b;
    int64_t rows, inner;
  };
  static constexpr int kMaxTerms = 4;

  Matrix<S> result;  // its columns are adjacent
  int64_t columns, heads = 1;
  const S* bias = nullptr;
  bool adds = false;
  Term terms[kMaxTerms] = {};
  int count = 0;

  Product& plus(Matrix<S> a, Matrix<S> b, int64_t rows, int64_t inner) {
    terms[count++] = {a, b, rows, inner};
    return *this;
  }
};

// No result may be read or written by another of the products.
template <class S>
void multiply_all(const std::vector<Product<S>>& products, int threads);

}  // namespace fastgat::cpu
