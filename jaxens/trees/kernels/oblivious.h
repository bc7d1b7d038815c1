// One split for all the nodes of a level, as in `oblivious.py`. A node that it would not help, or would leave too
// light, sits the level out and moves to its left child's place.
#pragma once

#include <cstdint>
#include <vector>

#include "levels.h"
#include "search.h"
#include "table.h"

namespace jaxens {

template <class Real, class Sums>
class ObliviousGrower {
 public:
  ObliviousGrower(const Problem<Real>& problem, const Tree<Real>& tree, const Bins& bins, Rows& rows, Sums& sums,
                  Team& team)
      : problem_(problem),
        tree_(tree),
        bins_(bins),
        rows_(rows),
        sums_(sums),
        team_(team),
        order_(bins_.n_features),
        arenas_(team.size()) {
    members_.reserve(team.size());
    for (int member = 0; member < team.size(); ++member) members_.emplace_back(bins_.width);
  }

  void grow(Node<Real>& root) {
    level_ = {&root};
    sums_.open(root, Crew(team_));
    rank_levels_once(root);
    // The level's seed is that of the node reached by always taking the lighter child.
    uint32_t seed = root.seed;
    int32_t seed_place = 0;
    for (int32_t depth = 0; problem_.may_split_at(depth); ++depth) {
      const int32_t feature = choose_split(seed);
      std::fill_n(tree_.feature + (1 << depth) - 1, 1 << depth, feature);
      bool is_right_lighter = true;
      for (const Node<Real>* node : level_) {
        if (node->place == seed_place && node->divides)
          is_right_lighter = node->split.right_weight < node->split.left_weight;
      }
      seed = child_seed(seed, is_right_lighter);
      seed_place = 2 * seed_place + (is_right_lighter ? 2 : 1);
      descend(problem_.may_split_at(depth + 1));
    }
    write_leaves(tree_, bins_, rows_, level_, team_);
  }

 private:
  struct alignas(64) Member {
    explicit Member(int32_t width) : own_gains(width + kLanes), level_gains(2 * static_cast<size_t>(width)) {}

    Buffer<Real> own_gains;
    std::vector<Real> level_gains;  // (missing right then left, cuts)
    Buffer<Sum> ranked_sums;
  };

  // A node that may split, and the factor that makes its gains comparable with the others'.
  struct Voter {
    Node<Real>* node;
    Rules<Real> rules;
    Real unit;
  };

  void rank_levels_once(const Node<Real>& root) {
    if (problem_.is_categorical == nullptr || !root.is_impure) return;
    const Rules<Real> rules(problem_, root.scale, root.n_scores);
    rankings_.resize(bins_.n_features);
    for (int32_t feature = 0; feature < bins_.n_features; ++feature) {
      if (problem_.has_levels(feature))
        rankings_[feature].rank(sums_.cuts(root, feature, 0, true), rules, problem_.level_smoothing);
    }
  }

  Cuts cuts_of(const Voter& voter, int32_t feature, int member) {
    const Cuts cuts = sums_.cuts(*voter.node, feature, member, true);
    if (!problem_.has_levels(feature)) return cuts;
    return rankings_[feature].reorder(cuts, voter.rules.n_stats, members_[member].ranked_sums);
  }

  Real sign_of(int32_t feature) const { return problem_.monotone == nullptr ? 0 : problem_.monotone[feature]; }

  void find_voters() {
    voters_.clear();
    Real largest_target = 0;
    Real least_curvature = kInfinity<Real>;
    for (Node<Real>* node : level_) {
      if (!node->is_impure) continue;
      voters_.push_back({node, Rules<Real>(problem_, node->scale, node->n_scores), 0});
      largest_target = std::max(largest_target, node->scale.target);
      least_curvature = std::min(least_curvature, node->scale.curvature);
    }
    for (Voter& voter : voters_) {
      const Real share = voter.rules.scale.target / largest_target;
      voter.unit = share * share * (least_curvature / voter.rules.scale.curvature);
    }
  }

  // Fills the member's `level_gains`, and returns the largest.
  Real add_up_gains(int32_t feature, int member) {
    Member& own = members_[member];
    std::fill(own.level_gains.begin(), own.level_gains.end(), kNoGain<Real>);
    for (const Voter& voter : voters_) {
      if (!(voter.unit > 0) || !may_use(problem_, *voter.node, feature)) continue;
      const Cuts cuts = cuts_of(voter, feature, member);
      const Real cost = penalty(cuts, voter.rules);
      const Real unit = voter.unit;
      Real* gains = own.own_gains.data();
      for (const int side : {0, 1}) {
        if (side == 0 || cuts.has_missing())
          scan_cuts(cuts, voter.rules, {1, cuts.last, side == 0, sign_of(feature), false}, gains);
        Real* __restrict totals = own.level_gains.data() + side * bins_.width;
        for (int32_t cut = 1; cut <= cuts.last; ++cut) {
          const Real more = std::max<Real>(totals[cut], 0) + std::max<Real>(gains[cut] - cost, 0) * unit;
          totals[cut] = gains[cut] >= 0 ? more : totals[cut];
        }
      }
    }
    return *std::max_element(own.level_gains.begin(), own.level_gains.end());
  }

  // Sets each node's `split` and `divides`, and returns their feature.
  int32_t choose_split(uint32_t seed) {
    find_voters();
    const int32_t n_features = bins_.n_features;
    const int32_t n_drawn = std::min(problem_.n_drawn, n_features);
    if (n_drawn < n_features) order_.shuffle(seed);
    std::vector<Real> gains(n_drawn);
    std::vector<int32_t> best_cuts(n_drawn);
    for (int32_t first = 0; first < n_features; first += n_drawn) {
      const int32_t count = std::min(n_drawn, n_features - first);
      const int32_t* features = order_.first(first + count) + first;
      team_.for_each(count, [&](int32_t slot, int member) {
        gains[slot] = vectorized([&] { return add_up_gains(features[slot], member); });
        best_cuts[slot] = first_best(members_[member].level_gains.data(), 2 * bins_.width);
      });
      if (const int32_t slot = first_best(gains.data(), count); slot >= 0 && best_cuts[slot] >= 0) {
        offer(features[slot], best_cuts[slot] % bins_.width, best_cuts[slot] < bins_.width);
        return features[slot];
      }
    }
    return order_.first(1)[0];
  }

  // Lets each node take the split or leave it.
  void offer(int32_t feature, int32_t cut, bool missing_right) {
    bool has_missing = false;
    Real right_surplus = 0;
    for (const Voter& voter : voters_) {
      Node<Real>& node = *voter.node;
      if (!may_use(problem_, node, feature)) continue;
      const Cuts cuts = cuts_of(voter, feature, 0);
      const Scan<Real> scan{cut, cut, missing_right, sign_of(feature), false};
      const Real gain = scan_cuts(cuts, voter.rules, scan, members_[0].own_gains.data());
      if (!(gain >= 0)) continue;
      const Sum left = cuts.sums[cut] - (missing_right ? cuts.sums[0] : 0);
      node.split.left_weight = to_real<Real>(left) * node.scale.weight;
      node.split.right_weight = to_real<Real>(cuts.sums[cuts.last] - left) * node.scale.weight;
      node.divides = is_worthwhile(problem_, true_gain(cuts, voter.rules, gain));
      has_missing |= cuts.has_missing();
      right_surplus += node.split.right_weight - node.split.left_weight * Real(1 + kTie);
    }
    for (const Voter& voter : voters_) {
      Split<Real>& split = voter.node->split;
      split.feature = feature;
      split.cut = cut;
      split.missing_right = has_missing ? missing_right : right_surplus > 0;
      if (voter.node->divides && problem_.has_levels(feature)) rankings_[feature].list_levels(Cuts{}, split);
    }
  }

  void descend(bool will_search) {
    const auto divide = [&](Node<Real>& node, Crew crew) {
      if (!node.divides) return;
      add_children(problem_, node, arenas_[crew.leader()]);
      write_split(problem_, tree_, node, 2 * node.place + 1);
      if (!will_search) return;
      rows_.divide(bins_, node, arenas_[crew.leader()], crew);
      sums_.open_children(node, {true, true}, crew);
    };
    if (level_.size() < 4 * static_cast<size_t>(team_.size())) {
      for (Node<Real>* node : level_) divide(*node, Crew(team_));
    } else {
      team_.for_each(static_cast<int32_t>(level_.size()),
                     [&](int32_t index, int member) { divide(*level_[index], Crew(member)); });
    }
    if (!will_search) return;
    std::vector<Node<Real>*> next;
    for (Node<Real>* node : level_) {
      if (node->divides) {
        next.insert(next.end(), {node->left, node->left + 1});
      } else {
        node->place = 2 * node->place + 1;
        ++node->depth;
        next.push_back(node);
      }
    }
    level_.swap(next);
  }

  const Problem<Real>& problem_;
  const Tree<Real>& tree_;
  const Bins& bins_;
  Rows& rows_;
  Sums& sums_;
  Team& team_;
  FeatureOrder order_;
  std::vector<Arena> arenas_;
  std::vector<Member> members_;
  std::vector<Ranking> rankings_;
  std::vector<Node<Real>*> level_;
  std::vector<Voter> voters_;
};

}  // namespace jaxens
