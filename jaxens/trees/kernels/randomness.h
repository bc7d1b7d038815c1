// A node's random choices, bit for bit as in `randomness.py`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include "numeric.h"

namespace jaxens {

inline uint32_t scramble(uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6BU;
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35U;
  return bits ^ (bits >> 16);
}

inline uint32_t hash(uint32_t seed, uint32_t counter) { return scramble(scramble(seed) + counter * 0x9E3779B9U); }

inline uint32_t child_seed(uint32_t seed, bool is_right) {
  return scramble(seed + (is_right ? 0xA54FF53AU : 0x3C6EF372U));
}

// Uniform in [0, 1).
inline float threshold_draw(uint32_t seed, uint32_t counter) {
  return static_cast<float>(hash(~seed, counter) >> 8) * 0x1p-24F;
}

// The features in the order in which a node draws them, sorted only as far as they are asked for.
class FeatureOrder {
 public:
  explicit FeatureOrder(int32_t n_features)
      : n_features_(n_features),
        index_bits_(bit_length(n_features - 1)),
        priorities_(static_cast<size_t>(ceil_divide(n_features, kLanes)) * kLanes),
        features_(n_features),
        n_sorted_(n_features) {
    std::iota(features_.begin(), features_.end(), 0);
  }

  // Until this is called, the order is that of the columns.
  void shuffle(uint32_t seed) {
    const int32_t n_features = n_features_;
    const int index_bits = index_bits_;
    int32_t* priorities = priorities_.data();
    for (int32_t feature = 0, end = static_cast<int32_t>(priorities_.size()); feature < end; ++feature) {
      const auto random_bits = static_cast<int32_t>(hash(seed, feature) >> 3 >> index_bits << index_bits);
      priorities[feature] = feature < n_features ? random_bits | feature : -1;
    }
    n_sorted_ = 0;
    floor_ = std::numeric_limits<int32_t>::max();
  }

  // The first `count` features.
  const int32_t* first(int32_t count) {
    if (count > n_sorted_ && n_features_ > kFewFeatures) sort_up_to(count);
    for (; n_sorted_ < count; ++n_sorted_) {
      int32_t best = -1;
      for (const int32_t priority : priorities_) best = std::max(best, priority | -int32_t{priority >= floor_});
      floor_ = best;
      features_[n_sorted_] = feature_of(best);
    }
    return features_.data();
  }

 private:
  // Up to here, a pass in vectors for each feature beats a sort, whose branches cannot be predicted.
  static constexpr int32_t kFewFeatures = 128;

  int32_t feature_of(int32_t priority) const { return priority & ((1 << index_bits_) - 1); }

  // Doubling keeps many small draws from costing the square of the features.
  void sort_up_to(int32_t count) {
    count = std::min(std::max(count, 2 * n_sorted_), n_features_);
    const auto begin = priorities_.begin();
    std::nth_element(begin + n_sorted_, begin + count - 1, priorities_.end(), std::greater<>());
    std::sort(begin + n_sorted_, begin + count, std::greater<>());
    for (; n_sorted_ < count; ++n_sorted_) features_[n_sorted_] = feature_of(priorities_[n_sorted_]);
  }

  int32_t n_features_;
  int index_bits_;
  std::vector<int32_t> priorities_;
  std::vector<int32_t> features_;
  int32_t n_sorted_;
  int32_t floor_ = 0;
};

}  // namespace jaxens
