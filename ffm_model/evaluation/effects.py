"""Separates main effects from interactions on a sample of rows, as functional ANOVA does.

A field pair's term is dot(S[f][g], S[g][f]), with S as in `score.py`. With m the mean of S over
the rows, the parts dot(S[f][g], m[g][f]) and dot(m[f][g], S[g][f]) depend on one field each, so
they are main effects. The remainder is the interaction.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ffm_model.config.features import CROSS_SEPARATOR, Features
from ffm_model.config.rows import Rows
from ffm_model.evaluation.fields import locate_entries, make_dependency_test
from ffm_model.models.score import RowMajorBatch, compute_pair_terms
from ffm_model.models.weights import Weights, get_pair_scale

_CHUNK_FLOATS = 2_000_000
_MAX_LISTED_PAIRS = 30
_MAX_TESTED_PAIRS = 10 * _MAX_LISTED_PAIRS
# Feature pairs are searched among this many features of a multi-valued field in each row.
_MAX_FEATURES_PER_FIELD = 8


class _FeaturePair(NamedTuple):
    """An interaction of two features. Pairs sort by `sum_of_squares`: effect^2 * row count."""

    sum_of_squares: float
    ids: list[int]
    effect: float
    row_fraction: float


class Effects:
    """The effects of a factorization model's `weights` on a sample of `rows`."""

    def __init__(self, features: Features, weights: Weights, rows: Rows) -> None:
        self._features = features
        self._linear = weights["linear"]
        self._rows = rows
        self._num_fields = len(features.sizes)
        self._scale = get_pair_scale(self._num_fields)
        # An FM is an FFM whose slots are all equal, and a linear model one whose slots are zero.
        latent = weights["latent"]
        shape = (len(latent), self._num_fields, latent.shape[2])
        self._latent = np.broadcast_to(latent if latent.size else np.float32(0), shape)

    @functools.cached_property
    def means(self) -> np.ndarray:
        """The mean of S, [num_fields, num_fields, k]."""
        rows = self._rows
        ids, indices = np.unique(rows.ids, return_inverse=True)
        value_sums = np.bincount(indices, rows.values if len(rows.values) else None)
        mean_values = (value_sums / rows.num_rows).astype(np.float32)
        field_bounds = np.searchsorted(ids, self._features.offsets)
        return np.array(
            [
                np.tensordot(mean_values[start:end], self._latent[ids[start:end]], 1)
                for start, end in itertools.pairwise(field_bounds)
            ]
        )

    @functools.cached_property
    def strengths(self) -> np.ndarray:
        """The standard deviation of each pair's interaction, [num_fields, num_fields]."""
        off_diagonal = 1 - np.eye(self._num_fields, dtype=np.float32)
        partner_means = self._compute_partner_means()
        moments = np.zeros((2, *off_diagonal.shape))
        for batch, latent in self._iterate_batches():
            pooled = np.asarray(batch.pool(batch.multiply_by_values(latent)))
            main_effects = np.einsum("bfgk,fgk->bfg", pooled, partner_means)
            # [f, g] and [g, f] each hold half of a term, so they are doubled.
            interactions = np.asarray(compute_pair_terms(latent, batch)) * (1 + off_diagonal)
            interactions -= main_effects + main_effects.transpose(0, 2, 1)
            moments += interactions.sum(axis=0), (interactions**2).sum(axis=0)
        mean, mean_square = moments / self._rows.num_rows
        return np.sqrt(np.maximum(mean_square - mean**2, 0))

    def compute_pair_main_effects(self, field: int, partner_mask: np.ndarray) -> np.ndarray:
        """Returns each feature's main effect through the pairs of `field` with masked fields."""
        start, end = self._features.offsets[field : field + 2]
        partner_mask = partner_mask & (np.arange(self._num_fields) != field)
        means = self.means[:, field] * partner_mask[:, None] * np.float32(self._scale)
        return np.einsum("ngk,gk->n", self._latent[start:end], means)

    def compute_main_effects(self, field: int) -> np.ndarray:
        """Returns what each of a field's features adds to the logit of an average row."""
        start, end = self._features.offsets[field : field + 2]
        return self._linear[start:end] + self.compute_pair_main_effects(
            field, np.ones(self._num_fields, bool)
        )

    def compute_importance(self) -> np.ndarray:
        """Returns the standard deviation of each field's main effect and interactions together."""
        partner_means = self._compute_partner_means()
        ids, indices = np.unique(self._rows.ids, return_inverse=True)
        main_effects = self._linear[ids]
        field_bounds = np.searchsorted(ids, self._features.offsets)
        for field, (start, end) in enumerate(itertools.pairwise(field_bounds)):
            latent = self._latent[ids[start:end]]
            main_effects[start:end] += np.tensordot(latent, partner_means[field])
        batch = RowMajorBatch.from_rows(self._rows)
        main_variances = np.asarray(
            batch.pool(batch.multiply_by_values(main_effects[indices]))
        ).var(axis=0)
        return np.sqrt(main_variances + (self.strengths**2).sum(axis=1))

    def find_strongest_pairs(
        self, pairs: Sequence[tuple[int, int]]
    ) -> dict[str, list[dict[str, Any]]]:
        """Ranks the field pairs by strength, and their feature pairs by contribution to it.

        If one field of a pair determines the other, their term is really a main effect, so the
        pair is omitted.
        """
        names = list(self._features.schema.fields)
        ranked = sorted(pairs, key=lambda pair: -self.strengths[pair])[:_MAX_TESTED_PAIRS]
        independent = (pair for pair in ranked if not self._is_dependent(*pair))
        field_pairs = list(itertools.islice(independent, _MAX_LISTED_PAIRS))
        feature_pairs = [
            pair for f, g in field_pairs if f != g for pair in self._find_feature_pairs(f, g)
        ]
        return {
            "field_pairs": [
                {
                    "name": names[f] + CROSS_SEPARATOR + names[g],
                    "strength": float(self.strengths[f, g]),
                }
                for f, g in field_pairs
            ],
            "feature_pairs": [
                {
                    "name": CROSS_SEPARATOR.join(map(self._features.get_feature_name, pair.ids)),
                    "effect": pair.effect,
                    "share": pair.row_fraction,
                }
                for pair in sorted(feature_pairs, reverse=True)[:_MAX_LISTED_PAIRS]
            ],
        }

    def tabulate_strengths(
        self, fields: Sequence[int], pairs: Sequence[tuple[int, int]]
    ) -> np.ndarray:
        """Returns `strengths` among `fields`, with NaN wherever `find_strongest_pairs` omits."""
        indices = {field: index for index, field in enumerate(fields)}
        table = np.full((len(fields), len(fields)), np.nan)
        for f, g in pairs:
            if f in indices and g in indices and not self._is_dependent(f, g):
                table[indices[f], indices[g]] = self.strengths[f, g]
        return np.fmax(table, table.T)

    @functools.cached_property
    def _is_dependent(self) -> Callable[[int, int], bool]:
        return functools.cache(make_dependency_test(self._rows, self._features))

    def _compute_partner_means(self) -> np.ndarray:
        """Returns scale * m[g][f] at [f, g], and zeros on the diagonal."""
        off_diagonal = 1 - np.eye(self._num_fields, dtype=np.float32)
        return self.means.transpose(1, 0, 2) * (off_diagonal * self._scale)[:, :, None]

    def _find_feature_pairs(self, f: int, g: int) -> Iterator[_FeaturePair]:
        """Yields the strongest feature pairs of fields `f` and `g`."""
        left_ids, left_values = self._gather_padded(f)
        right_ids, right_values = self._gather_padded(g)
        # [rows, left features, right features]
        products = left_values[:, :, None] * right_values[:, None, :]
        keys = left_ids[:, :, None] * len(self._latent) + right_ids[:, None, :]
        keys, first_indices, counts = np.unique(
            keys[products != 0], return_index=True, return_counts=True
        )
        ids = np.stack(np.divmod(keys, len(self._latent)), axis=1)
        # A pair's effect is evaluated with the values of its first occurrence.
        row, i, j = np.argwhere(products)[first_indices].T
        left_vectors = self._latent[ids[:, 0], g] * left_values[row, i, None] - self.means[f, g]
        right_vectors = self._latent[ids[:, 1], f] * right_values[row, j, None] - self.means[g, f]
        effects = (left_vectors * right_vectors).sum(axis=1) * self._scale
        sums_of_squares = effects**2 * counts
        for index in np.argsort(-sums_of_squares)[:_MAX_LISTED_PAIRS].tolist():
            yield _FeaturePair(
                sums_of_squares[index],
                ids[index].tolist(),
                float(effects[index]),
                int(counts[index]) / self._rows.num_rows,
            )

    def _gather_padded(self, field: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a field's ids and values, [rows, max features], padded with the value 0."""
        rows = self._rows
        all_starts, all_counts = locate_entries(rows)
        starts = all_starts[:, field, None]
        counts = all_counts[:, field, None]
        positions = np.arange(min(int(counts.max()), _MAX_FEATURES_PER_FIELD))
        is_present = positions < counts
        entries = np.where(is_present, starts + positions, starts)
        values = rows.values[entries] if len(rows.values) else 1.0
        return rows.ids[entries].astype(np.int64), values * is_present

    def _iterate_batches(self) -> Iterator[tuple[RowMajorBatch, np.ndarray]]:
        """Yields batches of bounded size, each with its vectors [entries, num_fields, k]."""
        rows = self._rows
        size = max(1, _CHUNK_FLOATS * rows.num_rows // (len(rows.ids) * self._latent[0].size))
        for chunk in rows.split([*range(0, rows.num_rows, size), rows.num_rows]):
            yield RowMajorBatch.from_rows(chunk), self._latent[chunk.ids]
