// Sparse attention on the CPU.
#pragma once

#include "common/problem.h"

namespace fastgat::cpu {

void forward(const Problem& problem, const View& out, int threads);
void weights(const Problem& problem, const View& attention, int threads);
void backward(const Problem& problem, const Gradients& grads, int threads);

}  // namespace fastgat::cpu
