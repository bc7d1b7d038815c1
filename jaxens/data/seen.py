"""What a model remembers of the rows that it was trained on, so that it can tell them from rows that it never saw.

A row is known by a hash of its features and targets as the learner got them, and a group by a hash of its label.
"""

import numbers
import zlib
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core.data import Data
from jaxens.core.mesh import spread_rows
from jaxens.core.numerics import sharded
from jaxens.core.numerics.arrays import divide
from jaxens.core.numerics.hashing import HashFilter, combine_hashes, digest, hash_rows, namespace_of, scramble
from jaxens.core.pytree import Struct
from jaxens.data.padding import with_zero_rows
from jaxens.losses._pairs import RankingTargets

_ROW_BITS_PER_LEVEL = 2**15
_GROUP_BITS_PER_LEVEL = 2**12
# Rows that merely look like training rows exceed their expected share by this many standard errors 1 time in 30,000.
_STANDARD_ERRORS = 4
# If more rows than this have copies, the rows that match none are unusual, and no fair sample.
_MAX_REPEAT_RATE = 0.1
# By chance, a set of rows may have this many fewer copies than its source would suggest.
_COPIES_MISSED = 8


class RowHashes(NamedTuple):
    """Hashes of some rows, each of shape (rows,). Those of features and targets are 0 only where the weight is."""

    features: Array
    targets: Array
    groups: Array | None = None

    @classmethod
    def of(cls, data: Data, group_words: Array | None = None) -> "RowHashes":
        has_weight = data.weights > 0
        # A query's code and ideal DCG depend on which other rows came with it.
        y = data.y.relevance if isinstance(data.y, RankingTargets) else data.y
        features, targets = (nonzero_hashes(each) * has_weight.astype(np.uint32) for each in (data.X, y))
        return cls(features, targets, None if group_words is None else scramble(group_words + np.uint32(1)))

    @property
    def has_weight(self) -> Array:
        return self.features != 0

    @property
    def whole_rows(self) -> Array:
        return combine_hashes(self.features, self.targets)


def nonzero_hashes(arrays: Any) -> Array:
    return hash_rows(arrays) | np.uint32(1)


class HoldoutRecipe(NamedTuple):
    """How to draw a fit's holdout again, with a digest of the held-out rows that shows whether the same ones came."""

    key_data: Any
    fraction: Any
    digest: Any


class SeenRows(Struct):
    """The training rows of a model and of all those that it continues.

    But for `in_order`, the shapes are the same for any data, so a model can be a scan's carry or one of a stack.

    Attributes:
        rows: Every row that was trained on. One that was only ever held out was not.
        groups: Their groups.
        n_rows: The latest fit's, up to the last that had weight.
        features_digest: Of its features, in their order.
        targets_digest: Of its targets.
        holdout: The latest fit's, with a fraction of 0 if it held nothing out.
        in_order: For a bagged model, the latest fit's rows, which its record of each member's sample follows.
    """

    rows: HashFilter
    groups: HashFilter
    n_rows: Array
    features_digest: Array
    targets_digest: Array
    holdout: HoldoutRecipe
    in_order: RowHashes | None = None

    @classmethod
    def after_fit(
        cls, earlier: "SeenRows | None", hashes: RowHashes, is_trained: Array, holdout: HoldoutRecipe
    ) -> "SeenRows":
        rows = HashFilter.empty(_ROW_BITS_PER_LEVEL) if earlier is None else earlier.rows
        groups = HashFilter.empty(_GROUP_BITS_PER_LEVEL) if earlier is None else earlier.groups
        row_numbers = namespace_of(is_trained).arange(len(is_trained), dtype=np.int32) + np.int32(1)
        return cls(
            rows=rows.including(hashes.whole_rows, is_trained),
            groups=groups if hashes.groups is None else groups.including(hashes.groups, is_trained),
            n_rows=(row_numbers * hashes.has_weight).max(),
            features_digest=digest(hashes.features, hashes.has_weight),
            targets_digest=digest(hashes.targets, hashes.has_weight),
            holdout=holdout,
        )

    def share_trained_on(self, hashes: RowHashes) -> Array:
        """An estimate of the share of these rows that were trained on, or 0 if chance explains those that match.

        New rows match too where the data has few distinct rows, and where the filter is crowded.
        """
        n_rows = hashes.has_weight.sum().astype(jnp.float32)
        share = (self.rows.contains(hashes.whole_rows) & hashes.has_weight).sum().astype(jnp.float32) / n_rows
        chance = self.rows.false_positive_rate
        # `chance` is itself an estimate, from at least as many rows as there are bits set. They match in pairs.
        n_behind_chance = jnp.bitwise_count(self.rows.bits.astype(jnp.uint8)).sum().astype(jnp.float32)
        variance = chance * (1 - chance) * (1 / n_rows + 2 / n_behind_chance)
        is_beyond_chance = share - chance > _STANDARD_ERRORS * jnp.sqrt(variance) + 2 / n_rows
        return jnp.where(is_beyond_chance, divide(share - chance, 1 - chance), 0)

    @property
    def has_many_copies(self) -> Array:
        return self.rows.repeat_rate > _MAX_REPEAT_RATE

    def may_match_as_common(self, hashes: RowHashes) -> Array:
        """Whether many of these rows could match because they are common. If so, they would also copy each other."""
        n_rows = hashes.has_weight.sum().astype(jnp.float32)
        own = HashFilter.empty(_ROW_BITS_PER_LEVEL).including(hashes.whole_rows, hashes.has_weight)
        own_rate = jnp.maximum(own.repeat_rate, 0) + _COPIES_MISSED / n_rows
        # A row's chance of having a copy grows at most in proportion to the number of rows.
        return self.has_many_copies & (own_rate * jnp.maximum(self.n_rows / n_rows, 1) > _MAX_REPEAT_RATE)

    def may_have_seen(self, hashes: RowHashes, group_codes: Array | None) -> Array:
        """For each row, whether it or its group may have been trained on. The others are a fair sample of new rows."""
        are_matches_real = self.share_trained_on(hashes) > 0
        is_match = self.rows.contains(hashes.whole_rows) & are_matches_real

        # The former features in their order, perhaps with more rows after them, are the same rows whatever the targets.
        is_in_prefix = jnp.arange(len(is_match)) < self.n_rows
        has_prefix = digest(hashes.features, hashes.has_weight & is_in_prefix) == self.features_digest
        has_same_targets = digest(hashes.targets, hashes.has_weight & is_in_prefix) == self.targets_digest
        by_position = has_prefix & is_in_prefix

        by_content = is_match | (by_position & ~(has_same_targets & are_matches_real))
        # The rows after the prefix may be those of a fit before the latest.
        others = hashes._replace(features=jnp.where(by_position, 0, hashes.features))
        is_seen = jnp.where(self.has_many_copies, by_position | (self.share_trained_on(others) > 0), by_content)
        if group_codes is None or hashes.groups is None:
            return is_seen
        # A large group nearly always has a row that matches by chance.
        counts = jnp.stack([is_seen & hashes.has_weight, hashes.has_weight], 1).astype(jnp.float32)
        n_seen, n_rows = sharded.take(sharded.segment_totals(counts, group_codes), group_codes).T
        has_seen_rows = n_seen > n_rows * (1 + self.rows.false_positive_rate) / 2
        return has_seen_rows | self.groups.contains(hashes.groups)


def group_words(labels: Any, data: Data) -> Array | None:
    """A uint32 for each row of `data` that stands for its group's label, in this fit and in any other."""
    if labels is None:
        return None
    n_rows = len(labels)
    words: Any = _words_on_host(labels) if isinstance(labels, np.ndarray) else _words_on_device(labels)
    length = len(data.X) - data.n_padding
    spread: Array = spread_rows(with_zero_rows(words, length) if length > n_rows else words)
    return spread


# A whole number gets the same word from both of these, whatever its type.


def _words_on_host(labels: np.ndarray) -> np.ndarray:
    if labels.dtype == object and all(isinstance(label, numbers.Real) for label in labels):
        labels = np.array(labels.tolist())
    if labels.dtype.kind not in "biuf":
        return np.fromiter(map(zlib.crc32, map(str.encode, map(str, labels.tolist()))), np.uint32, len(labels))
    with np.errstate(invalid="ignore"):
        integers = labels.astype(np.int64)
    if labels.dtype.kind == "f":
        integers = np.where(integers == labels, integers, labels.astype(np.float32).view(np.int32))
    return _fold(integers)


def _words_on_device(labels: Array) -> Array:
    integers = labels.astype(int)
    if labels.dtype.kind == "f":
        integers = jnp.where(labels % 1 == 0, integers, labels.astype(jnp.float32).view(jnp.int32).astype(int))
    words: Array = _fold(integers) if integers.dtype == np.int64 else integers.astype(jnp.uint32)
    return words


def _fold(integers: Any) -> Any:
    """64 bits as 32, leaving alone a number that has no more."""
    high = (integers - integers.astype(np.int32).astype(np.int64)) >> 32
    return integers.astype(np.uint32) ^ scramble(high.astype(np.uint32))
