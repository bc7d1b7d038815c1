// Weighted sums over each leaf's rows, from which JAX works out a boosting round's steps.
#pragma once

#include <array>
#include <cstdint>

#include "team.h"

namespace jaxens {

template <class Real>
struct LeafTotals {
  static constexpr int kColumns = 3;
  int32_t n_rows = 0;
  int32_t n_leaves = 0;
  const int32_t* leaf = nullptr;
  const Real* weights = nullptr;
  std::array<const Real*, kColumns> columns{};
  Real* totals = nullptr;  // (1 + kColumns, leaves): the weights, and then each column
};

// A row of weight 0 adds nothing, whatever it holds.
template <class Real>
void sum_by_leaf(const LeafTotals<Real>& job, Threads threads);

}  // namespace jaxens
