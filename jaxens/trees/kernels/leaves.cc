#include "leaves.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "binning.h"
#include "memory.h"
#include "numeric.h"

namespace jaxens {
namespace {

// A step down a tree waits for memory, so this many rows walk together.
constexpr int kGroup = 8;
constexpr int64_t kWalksPerThread = 4096;

bool has_children(int32_t left, int32_t node, int32_t n_nodes) { return left > node && left < n_nodes - 1; }

int32_t leaf_number(int32_t left, int32_t n_leaves) {
  return static_cast<int32_t>(std::clamp<int64_t>(-int64_t{left}, 0, n_leaves - 1));
}

template <class Real>
uint32_t feature_at(const Forest<Real>& forest, int64_t node, int32_t n_features) {
  const uint32_t feature = forest.feature_bytes == 1   ? static_cast<const uint8_t*>(forest.feature)[node]
                           : forest.feature_bytes == 2 ? static_cast<const uint16_t*>(forest.feature)[node]
                                                       : static_cast<const uint32_t*>(forest.feature)[node];
  return std::min<uint32_t>(feature, n_features - 1);
}

// Walks `count` rows down a tree. `goes_right(node, row)` is asked of leaves too, which costs less than a branch.
template <class Test>
void walk(const int32_t* left, int32_t n_nodes, int32_t n_leaves, int32_t count, int32_t* leaves, Test goes_right) {
  for (int32_t first = 0; first < count; first += kGroup) {
    const int32_t size = std::min(kGroup, count - first);
    int32_t nodes[kGroup] = {};
    for (bool is_inside = has_children(left[0], 0, n_nodes); is_inside;) {
      is_inside = false;
      for (int32_t lane = 0; lane < size; ++lane) {
        const int32_t node = nodes[lane];
        const int32_t moves = -int32_t{has_children(left[node], node, n_nodes)};
        nodes[lane] = ((left[node] & moves) | (node & ~moves)) + (int32_t{goes_right(node, first + lane)} & moves);
        is_inside |= has_children(left[nodes[lane]], nodes[lane], n_nodes);
      }
    }
    for (int32_t lane = 0; lane < size; ++lane) leaves[first + lane] = leaf_number(left[nodes[lane]], n_leaves);
  }
}

// Reads the trees and the rows as they are, which is best for few of either.
template <class Real>
class PlainWalker {
 public:
  struct Tile {
    const Real* values;
    int32_t n_rows;
  };

  PlainWalker(const Forest<Real>& forest, const Features<Real>& X) : forest_(forest), X_(X) {}

  int32_t rows_per_tile() const { return 512; }

  void load(int64_t first, int32_t count, Tile& tile) const { tile = {X_.values + first * X_.n_features, count}; }

  void find(int64_t tree, const Tile& tile, int32_t* leaves) const {
    const Forest<Real> forest = forest_;
    const int32_t n_features = X_.n_features;
    const int64_t root = tree * forest.n_nodes;
    walk(forest.left + root, forest.n_nodes, forest.n_leaves, tile.n_rows, leaves, [&](int32_t own, int64_t row) {
      const int64_t node = root + own;
      const Real value = tile.values[row * n_features + feature_at(forest, node, n_features)];
      const bool right = (value > forest.threshold[node]) | (std::isnan(value) & (forest.missing_right[node] != 0));
      if (forest.level_words == 0) return right;
      const uint32_t code = level_code(value, 32 * forest.level_words - 1);
      return right != ((forest.levels[node * forest.level_words + code / 32] >> code % 32 & 1) != 0);
    });
  }

 private:
  const Forest<Real>& forest_;
  const Features<Real>& X_;
};

// Recodes the trees and the rows so that a step is one comparison of integers. Each value has two keys, in which NaN is
// lowest and highest, and a leaf is its own left child.
template <class Real>
class KeyedWalker {
 public:
  using Key = std::make_unsigned_t<Ordinal<Real>>;

  // Both arrays are (groups, features, the two keys, rows of the group).
  struct Tile {
    Buffer<Key> keys;
    Buffer<uint32_t> codes;
    int32_t n_rows;
  };

  KeyedWalker(const Forest<Real>& forest, const Features<Real>& X, Team& team)
      : forest_(forest), X_(X), group_size_(size_t{2} * kGroup * X.n_features), trees_(forest.n_trees) {
    team.for_each(forest.n_trees, [&](int32_t tree, int) { recode(tree); });
    size_t n_nodes = 0;
    for (const Recoded& tree : trees_) n_nodes += tree.left.size();
    // Small trees stay in cache, and then so should the rows. A large tree should meet many rows once it is loaded.
    const size_t tile_bytes = n_nodes < kFewNodes ? size_t{1} << 14 : size_t{1} << 18;
    rows_per_tile_ =
        kGroup * static_cast<int32_t>(std::clamp<size_t>(tile_bytes / (group_size_ * sizeof(Key)), 4, 256));
  }

  int32_t rows_per_tile() const { return rows_per_tile_; }

  void load(int64_t first, int32_t count, Tile& tile) const {
    const int32_t n_groups = ceil_divide(count, kGroup);
    const int64_t n_features = X_.n_features;
    const int32_t n_levels = 32 * forest_.level_words - 1;
    tile.n_rows = count;
    Key* __restrict keys = tile.keys.reserve(n_groups * group_size_);
    uint32_t* __restrict codes = tile.codes.reserve(n_levels > 0 ? n_groups * group_size_ : 0);
    for (int32_t group = 0; group < n_groups; ++group) {
      const Real* rows[kGroup];
      for (int lane = 0; lane < kGroup; ++lane) {
        rows[lane] = X_.values + (first + std::min(group * kGroup + lane, count - 1)) * n_features;
      }
      for (int64_t feature = 0; feature < n_features; ++feature) {
        const size_t place = group * group_size_ + 2 * feature * kGroup;
        Real values[kGroup];
        for (int lane = 0; lane < kGroup; ++lane) values[lane] = rows[lane][feature];
        for (int lane = 0; lane < kGroup; ++lane) {
          const Key all_if_missing = Key{0} - Key{std::isnan(values[lane])};
          keys[place + lane] = key_of(values[lane]) & ~all_if_missing;
          keys[place + kGroup + lane] = key_of(values[lane]) | all_if_missing;
        }
        for (int lane = 0; n_levels > 0 && lane < kGroup; ++lane) {
          codes[place + lane] = codes[place + kGroup + lane] = level_code(values[lane], n_levels);
        }
      }
    }
  }

  // `leaves` must have room for whole groups.
  void find(int64_t tree, const Tile& tile, int32_t* leaves) const {
    if (trees_[tree].has_levels) return descend<true>(tree, tile, leaves);
    descend<false>(tree, tile, leaves);
  }

 private:
  static constexpr size_t kFewNodes = size_t{1} << 15;
  // Up to this depth, walking every row to the bottom costs less than asking whether all have arrived.
  static constexpr int32_t kShallow = 8;

  struct Recoded {
    std::vector<Key> threshold;
    std::vector<uint32_t> place;  // of the node's keys in a group
    std::vector<uint32_t> left;
    std::vector<int32_t> leaf;
    std::vector<uint32_t> levels;
    int32_t depth = 0;
    bool has_levels = false;
  };

  static Key key_of(Real value) { return static_cast<Key>(to_ordinal(value)) ^ (Key{1} << (8 * sizeof(Key) - 1)); }

  // Only as far into the table as the root can reach.
  void recode(int64_t number) {
    const int64_t root = number * forest_.n_nodes;
    const int32_t* left = forest_.left + root;
    const int64_t n_words = forest_.level_words;
    int32_t size = 1;
    for (int32_t node = 0; node < size; ++node) {
      if (has_children(left[node], node, forest_.n_nodes)) size = std::max(size, left[node] + 2);
    }
    Recoded& tree = trees_[number];
    tree.threshold.assign(size, ~Key{0});
    tree.place.resize(size);
    tree.left.resize(size);
    tree.leaf.resize(size);
    tree.levels.resize(size * n_words);
    std::vector<int32_t> depths(size);
    for (int32_t node = 0; node < size; ++node) {
      tree.left[node] = node;
      tree.leaf[node] = leaf_number(left[node], forest_.n_leaves);
      tree.depth = std::max(tree.depth, depths[node]);
      if (!has_children(left[node], node, forest_.n_nodes)) continue;
      const Real threshold = forest_.threshold[root + node];
      const uint32_t missing_right = forest_.missing_right[root + node] != 0 ? 1 : 0;
      tree.threshold[node] = key_of(std::isnan(threshold) ? kInfinity<Real> : threshold);
      tree.place[node] = (2 * feature_at(forest_, root + node, X_.n_features) + missing_right) * kGroup;
      tree.left[node] = left[node];
      for (const int side : {0, 1}) depths[left[node] + side] = std::max(depths[left[node] + side], depths[node] + 1);
      for (int64_t word = 0; word < n_words; ++word) {
        tree.levels[node * n_words + word] = forest_.levels[(root + node) * n_words + word];
        tree.has_levels |= tree.levels[node * n_words + word] != 0;
      }
    }
  }

  template <bool kHasLevels>
  void descend(int64_t number, const Tile& tile, int32_t* __restrict leaves) const {
    const Recoded& tree = trees_[number];
    const Key* threshold = tree.threshold.data();
    const uint32_t* place = tree.place.data();
    const uint32_t* left = tree.left.data();
    const uint32_t* levels = tree.levels.data();
    const size_t n_words = forest_.level_words;
    const int32_t depth = tree.depth;
    for (int32_t group = 0; group * kGroup < tile.n_rows; ++group) {
      const Key* keys = tile.keys.data() + group * group_size_;
      const uint32_t* codes = kHasLevels ? tile.codes.data() + group * group_size_ : nullptr;
      const auto child = [&](size_t node, size_t lane) -> size_t {
        const size_t own = place[node];
        const uint32_t right = threshold[node] < keys[own + lane] ? 1 : 0;
        if constexpr (!kHasLevels) return left[node] + right;
        const uint32_t code = codes[own + lane];
        return left[node] + (right ^ (levels[node * n_words + code / 32] >> code % 32 & 1));
      };
      size_t nodes[kGroup];
      for (size_t lane = 0; lane < kGroup; ++lane) nodes[lane] = child(0, lane);
      for (int32_t step = 1; step < depth; ++step) {
        for (size_t lane = 0; lane < kGroup; ++lane) nodes[lane] = child(nodes[lane], lane);
        if (step < kShallow || step % 2 == 0) continue;
        size_t moves = 0;
        for (const size_t node : nodes) moves |= left[node] ^ node;
        if (moves == 0) break;
      }
      for (size_t lane = 0; lane < kGroup; ++lane) *leaves++ = tree.leaf[nodes[lane]];
    }
  }

  const Forest<Real>& forest_;
  const Features<Real>& X_;
  size_t group_size_;
  std::vector<Recoded> trees_;
  int32_t rows_per_tile_ = 0;
};

// Calls `use(tree, first_row, n_rows, leaves)` for each tile of rows, and within it for each wanted tree in order.
template <class Real, class Wanted, class Use>
void for_each_tile(const Forest<Real>& forest, const Features<Real>& X, Threads threads, Wanted is_wanted, Use use) {
  Team team(threads.for_work(int64_t{X.n_rows} * forest.n_trees, kWalksPerThread));
  const auto run = [&](const auto& walker) {
    struct alignas(64) Member {
      typename std::decay_t<decltype(walker)>::Tile tile;
      Buffer<int32_t> leaves;
    };
    std::vector<Member> members(team.size());
    const int32_t size = std::min(walker.rows_per_tile(), std::max(ceil_divide(X.n_rows, team.size()), 1));
    team.for_each(ceil_divide(X.n_rows, size), [&](int32_t number, int member) {
      const int32_t first = number * size;
      const int32_t count = std::min(size, X.n_rows - first);
      int32_t* leaves = members[member].leaves.reserve(size + kGroup);
      vectorized([&] { walker.load(first, count, members[member].tile); });
      for (int32_t tree = 0; tree < forest.n_trees; ++tree) {
        if (!is_wanted(tree)) continue;
        walker.find(tree, members[member].tile, leaves);
        use(tree, first, count, leaves);
      }
    });
  };
  const bool recoding_pays = int64_t{X.n_rows} * 4 >= forest.n_nodes && int64_t{forest.n_trees} * 32 >= X.n_features;
  if (recoding_pays && X.n_rows >= 2 * kGroup) return run(KeyedWalker<Real>(forest, X, team));
  run(PlainWalker<Real>(forest, X));
}

}  // namespace

template <class Real>
void find_leaves(const Forest<Real>& forest, const Features<Real>& X, int32_t* leaves, Threads threads) {
  const auto copy = [&](int64_t tree, int32_t first, int32_t count, const int32_t* found) {
    std::copy_n(found, count, leaves + tree * X.n_rows + first);
  };
  for_each_tile(forest, X, threads, [](int32_t) { return true; }, copy);
}

template <class Real>
void add_leaves(const Forest<Real>& forest, const Features<Real>& X, const LeafSums<Real>& job, Threads threads) {
  const int64_t n_values = job.n_values;
  const int64_t row_size = job.n_groups * n_values;
  for (int64_t row = 0; row < X.n_rows; ++row) {
    for (int64_t index = 0; index < row_size; ++index) job.sums[row * row_size + index] = job.start[index];
  }
  const auto add = [&](int64_t tree, int32_t first, int32_t count, const int32_t* leaves) {
    const Real* __restrict values = job.values + tree * forest.n_leaves * n_values;
    Real* __restrict sums = job.sums + first * row_size + tree % job.n_groups * n_values;
    const Real factor = job.factors[tree];
    if (n_values == 1) {
      for (int64_t row = 0; row < count; ++row) sums[row * row_size] += values[leaves[row]] * factor;
      return;
    }
    vectorized([&] {
      for (int64_t row = 0; row < count; ++row) {
        const Real* own = values + leaves[row] * n_values;
        for (int64_t index = 0; index < n_values; ++index) sums[row * row_size + index] += own[index] * factor;
      }
    });
  };
  for_each_tile(forest, X, threads, [&](int32_t tree) { return job.factors[tree] != 0; }, add);
}

template <class Real>
void find_oblique_leaves(const ObliqueTree<Real>& tree, const Features<Real>& X, int32_t* leaves, Threads threads) {
  constexpr int32_t kRowsPerTile = 512;
  Team team(threads.for_work(X.n_rows, kWalksPerThread));
  team.for_each(ceil_divide(X.n_rows, kRowsPerTile), [&](int32_t tile, int) {
    const int32_t first = tile * kRowsPerTile;
    const auto goes_right = [&](int64_t node, int64_t row) {
      const Real* values = X.values + (first + row) * X.n_features;
      Real sum = 0;
      for (int64_t term = node * tree.n_columns; term < (node + 1) * tree.n_columns; ++term) {
        sum += tree.slopes[term] * values[std::clamp(tree.columns[term], 0, X.n_features - 1)];
      }
      return sum > tree.threshold[node];
    };
    const int32_t count = std::min(kRowsPerTile, X.n_rows - first);
    walk(tree.left, tree.n_nodes, (tree.n_nodes + 1) / 2, count, leaves + first, goes_right);
  });
}

template void find_leaves(const Forest<float>&, const Features<float>&, int32_t*, Threads);
template void find_leaves(const Forest<double>&, const Features<double>&, int32_t*, Threads);
template void add_leaves(const Forest<float>&, const Features<float>&, const LeafSums<float>&, Threads);
template void add_leaves(const Forest<double>&, const Features<double>&, const LeafSums<double>&, Threads);
template void find_oblique_leaves(const ObliqueTree<float>&, const Features<float>&, int32_t*, Threads);
template void find_oblique_leaves(const ObliqueTree<double>&, const Features<double>&, int32_t*, Threads);

}  // namespace jaxens
