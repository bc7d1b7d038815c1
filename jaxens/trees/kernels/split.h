// The best cut of one feature in one node. The formulas, and so their rounding, are those of `split.py`.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "binning.h"
#include "grow.h"
#include "memory.h"
#include "numeric.h"

namespace jaxens {

// Gains this close are a tie, settled by order.
constexpr double kTie = 1e-5;

// Stands for the gain of a cut that is not allowed.
template <class Real>
constexpr Real kNoGain = -1;

// What 1 stands for in the integer sums.
template <class Real>
struct Scale {
  Real weight;
  Real curvature;
  Real target;
};

// Running sums over a feature's bins. Entry 0 holds the missing values, and entry `last` the whole node.
struct Cuts {
  const Sum* sums;  // (statistics, stride)
  size_t stride;
  int32_t last;
  const int32_t* codes;  // each entry's bin, or null if no bin is left out

  const Sum* of(int32_t statistic) const { return sums + statistic * stride; }
  int32_t code(int32_t entry) const { return codes == nullptr ? entry : codes[entry]; }
  bool has_missing() const { return sums[0] != 0; }

  // The first entry after `entry` that adds weight, or one past the last.
  int32_t next_occupied(int32_t entry) const {
    const Sum weight = sums[entry];
    while (entry <= last && sums[entry] == weight) ++entry;
    return entry;
  }
};

// The rules of a problem in the units of one node.
template <class Real>
struct Rules {
  Rules(const Problem<Real>& problem, const Scale<Real>& node_scale, int32_t n_scores)
      : scale(node_scale),
        l2(problem.l2 / scale.curvature),
        least_weight(std::max<Real>(problem.min_leaf_weight * Real(1 - 1e-6) / scale.weight, 1)),
        first_target(problem.first_target()),
        n_stats(first_target + n_scores) {}

  Scale<Real> scale;
  Real l2;
  Real least_weight;
  int32_t first_target;
  int32_t n_stats;
};

template <class Real>
struct Split {
  int32_t feature = 0;
  int32_t cut = 0;  // codes up to this go left
  bool missing_right = false;
  bool has_levels = false;
  Real gain = -kInfinity<Real>;
  Real left_weight = 0;
  Real right_weight = 0;
  std::array<uint32_t, kMostLevelWords> levels{};  // the codes that go the other way from missing values
};

// Which cuts to judge, and how.
template <class Real>
struct Scan {
  int32_t first;
  int32_t last;
  bool missing_right;
  Real sign;                  // 1 or -1 if the targets must rise or fall
  bool frees_missing_values;  // whether `sign` spares the cut that only sets them apart
};

// Writes each cut's gain before the penalty, or `kNoGain`, and returns the largest.
template <bool kOneScore, class Real>
Real scan_cuts(const Cuts& cuts, const Rules<Real>& rules, const Scan<Real>& scan, Real* __restrict gains) {
  struct Sides {
    const Sum* running;
    Sum sent_right;
    Sum whole;
    Sum left(int32_t entry) const { return running[entry] - sent_right; }
    Sum right(int32_t entry) const { return whole - left(entry); }
  };
  const auto sides_of = [&](int32_t statistic) {
    const Sum* running = cuts.of(statistic);
    return Sides{running + scan.first, scan.missing_right ? running[0] : 0, running[cuts.last]};
  };
  const Sides weight = sides_of(0);
  const Sides pull = sides_of(rules.first_target - 1);
  const Sides first_target = sides_of(rules.first_target);
  const Real l2 = rules.l2;
  const auto gap = [&pull, l2](const Sides& target, int32_t entry) {
    return to_real<Real>(target.left(entry)) / (to_real<Real>(pull.left(entry)) + l2) -
           to_real<Real>(target.right(entry)) / (to_real<Real>(pull.right(entry)) + l2);
  };
  const int32_t count = scan.last - scan.first + 1;
  const int32_t padded = (count + kLanes - 1) & -kLanes;
  gains += scan.first;
  if constexpr (!kOneScore) {
    std::fill_n(gains, padded, 0);
    for (int32_t statistic = rules.first_target + 1; statistic < rules.n_stats; ++statistic) {
      const Sides target = sides_of(statistic);
      for (int32_t entry = 0; entry < padded; ++entry) gains[entry] += gap(target, entry) * gap(target, entry);
    }
  }
  const Real least_weight = rules.least_weight;
  const Real sign = scan.sign;
  const Sum free_weight = scan.frees_missing_values ? weight.whole : ~Sum{0};
  // Compilers put a maximum in vectors only if it is of integers, and gains order as their bits do.
  auto best = bit_cast<Ordinal<Real>>(kNoGain<Real>);
  for (int32_t entry = 0; entry < padded; ++entry) {
    const Real left_pull = to_real<Real>(pull.left(entry)) + l2;
    const Real right_pull = to_real<Real>(pull.right(entry)) + l2;
    const Real first_gap = gap(first_target, entry);
    const Real squares = kOneScore ? first_gap * first_gap : first_gap * first_gap + gains[entry];
    const Real gain = squares * (left_pull * right_pull / (left_pull + right_pull));
    const bool is_heavy = to_real<Real>(std::min(weight.left(entry), weight.right(entry))) >= least_weight;
    const bool is_in_order = (first_gap * sign <= 0) | (weight.running[entry] == free_weight);
    const bool is_allowed = (entry < count) & is_heavy & is_in_order & (gain >= 0);
    const Real allowed = is_allowed ? gain : kNoGain<Real>;
    gains[entry] = allowed;
    best = std::max(best, bit_cast<Ordinal<Real>>(allowed));
  }
  return bit_cast<Real>(best);
}

template <class Real>
Real scan_cuts(const Cuts& cuts, const Rules<Real>& rules, const Scan<Real>& scan, Real* gains) {
  return rules.n_stats == rules.first_target + 1 ? scan_cuts<true>(cuts, rules, scan, gains)
                                                 : scan_cuts<false>(cuts, rules, scan, gains);
}

// What it costs to pay `l2` on two leaves in place of one.
template <class Real>
Real penalty(const Cuts& cuts, const Rules<Real>& rules) {
  if (rules.l2 == 0) return 0;
  Real squares = 0;
  for (int32_t statistic = rules.first_target; statistic < rules.n_stats; ++statistic) {
    const Real whole = to_real<Real>(cuts.of(statistic)[cuts.last]);
    squares += whole * whole;
  }
  const Real pull = to_real<Real>(cuts.of(rules.first_target - 1)[cuts.last]);
  return squares / (pull + rules.l2) * (rules.l2 / (pull + 2 * rules.l2));
}

// In the targets' units. For tiny targets the product underflows, but its sign must survive.
template <class Real>
Real true_gain(const Cuts& cuts, const Rules<Real>& rules, Real unpenalized) {
  const Real unscaled = unpenalized - penalty(cuts, rules);
  const Real size = std::abs(unscaled) * (rules.scale.target / rules.scale.curvature) * rules.scale.target;
  return unscaled == 0 ? 0 : std::copysign(std::max(size, std::numeric_limits<Real>::min()), unscaled);
}

// With no penalty even a gain of 0 will do, as XOR needs.
template <class Real>
bool is_worthwhile(const Problem<Real>& problem, Real gain) {
  return gain > 0 || (gain == 0 && problem.curvature == nullptr && problem.l2 == 0);
}

// Finds a feature's best gain. Most features lose, so the cut behind that gain is worked out only on request.
template <class Real>
class CutFinder {
 public:
  explicit CutFinder(int32_t width) : width_(width), right_gains_(width + kLanes), left_gains_(width + kLanes) {}

  // `draw` is a uniform number that picks the only cut to try.
  Real best_gain(const Cuts& cuts, const Rules<Real>& rules, Real sign, std::optional<float> draw) {
    first_ = cuts.next_occupied(0);
    last_ = cuts.last;
    if (first_ > last_) return kNoGain<Real>;
    while (cuts.sums[last_ - 1] == cuts.sums[last_]) --last_;
    if (first_ == last_ && !cuts.has_missing()) return kNoGain<Real>;
    drawn_cut_.reset();
    if (draw) keep_only_drawn_cut(cuts, *draw);
    best_ = scan_cuts(cuts, rules, {first_, last_, true, sign, true}, right_gains_.data());
    right_best_ = best_;
    if (cuts.has_missing()) {
      best_ = std::max(best_, scan_cuts(cuts, rules, {first_, last_, false, sign, true}, left_gains_.data()));
    }
    return best_;
  }

  // The split behind the last `best_gain`, but for its feature and levels.
  Split<Real> split(const Cuts& cuts, const Rules<Real>& rules) const {
    Split<Real> split;
    const Real tie = best_ * Real(1 - kTie);
    split.missing_right = right_best_ >= tie;
    const Real* gains = split.missing_right ? right_gains_.data() : left_gains_.data();
    int32_t entry = first_;
    while (entry < last_ && gains[entry] < tie) ++entry;
    const Sum missing = cuts.sums[0];
    const Sum whole = cuts.sums[cuts.last];
    const Sum below = cuts.sums[entry] - missing;
    const Sum above = whole - cuts.sums[entry];
    // Cutting in the middle of the empty bins generalises best. With no value above, even unseen ones go left.
    split.cut = above == 0 ? width_ - 1
                           : drawn_cut_.value_or((cuts.code(entry) + cuts.code(cuts.next_occupied(entry)) - 1) / 2);
    if (missing == 0) split.missing_right = to_real<Real>(above) > to_real<Real>(below) * Real(1 + kTie);
    const Sum left = split.missing_right ? below : below + missing;
    split.left_weight = to_real<Real>(left) * rules.scale.weight;
    split.right_weight = to_real<Real>(whole - left) * rules.scale.weight;
    split.gain = true_gain(cuts, rules, best_);
    return split;
  }

 private:
  void keep_only_drawn_cut(const Cuts& cuts, float draw) {
    const int32_t lowest = cuts.code(first_);
    const int32_t cut = lowest + static_cast<int32_t>(draw * static_cast<float>(cuts.code(last_) - lowest));
    while (first_ < last_ && cuts.code(first_ + 1) <= cut) ++first_;
    last_ = first_;
    drawn_cut_ = cut;
  }

  int32_t width_;
  Buffer<Real> right_gains_;  // if missing values go right
  Buffer<Real> left_gains_;
  int32_t first_ = 0;
  int32_t last_ = 0;
  std::optional<int32_t> drawn_cut_;
  Real best_ = 0;
  Real right_best_ = 0;
};

}  // namespace jaxens
