"""Measures a model on positives, by the rank of each one's item among the items of its day."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from ffm_model.export.scoring import make_embedder
from ffm_model.inference.predictor import Predictor
from ffm_model.models.catalog.items import find_distinct
from ffm_model.models.catalog.ranks import Queries, RankMetrics
from pipelines.retraining.columns import convert_block
from pipelines.retraining.scores import AucEstimate, Sample, ScoredSample, encode_logged_values
from pipelines.scoring.group_key import combine_keys, hash_tokens

_MAX_ROWS = 10_000
_MAX_OTHER_ITEMS = 10_000


@dataclasses.dataclass(frozen=True)
class RankedSample(ScoredSample):
    """A sample of positives, and the `ranks` of their items among `item_count`, from 0."""

    ranks: np.ndarray
    item_count: int

    def replace_with_constant(self, mean_label: float) -> Self:
        """Returns the same rows under a constant score, whose ties are broken at random."""
        ranks = np.random.default_rng(0).integers(self.item_count, size=len(self.ranks))
        return dataclasses.replace(self, ranks=ranks)

    def take(self, indices: np.ndarray) -> Self:
        return dataclasses.replace(
            self,
            sample=self.sample.take(indices),
            logits=self.logits[indices],
            ranks=self.ranks[indices],
        )

    @functools.cached_property
    def predictions(self) -> np.ndarray:
        """The labels: every row is expected to be a positive, so calibration cannot fail."""
        return self.sample.labels

    @functools.cached_property
    def losses(self) -> np.ndarray:
        return self._rank_metrics.losses

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        error = self.sample.compute_standard_error(self.losses)
        return self._rank_metrics.summary() | {f"{self.task.loss_name}_error": error}

    def estimate_auc(self) -> AucEstimate | None:
        """Returns the probability that a positive's item is above another item."""
        if not self.sample.weights.any():
            return None
        # The rows of one item have correlated ranks, so the items bound the sample size too.
        variance = (1 / self.sample.compute_effective_size() + 1 / self.item_count) / 12
        return AucEstimate(self._rank_metrics.auc, math.sqrt(variance))

    @property
    def _rank_metrics(self) -> RankMetrics:
        return RankMetrics(self.ranks, self.sample.weights, self.item_count)


class CatalogRanker:
    """Ranks the same items for the same positives under any model.

    The positives are a sample of `block`. The items are theirs, and a sample of those of
    `other_blocks`. They are identified by their raw values, since vocabularies differ by model.
    """

    def __init__(self, schema: Schema, block: Block, other_blocks: Sequence[Block] = ()) -> None:
        self._schema = schema
        rng = np.random.default_rng(0)
        rows = np.sort(rng.permutation(np.flatnonzero(block.weights))[:_MAX_ROWS])
        self._positives = block.take(rows)
        self._sample = Sample.from_block(self._positives, negative_rate=1)
        item_rows = Block.concatenate([*other_blocks, block])
        last_rows, item_indices = find_distinct(_hash_items(item_rows, schema))
        positive_items = item_indices[-len(block) :][rows]
        kept_items = np.union1d(rng.permutation(len(last_rows))[:_MAX_OTHER_ITEMS], positive_items)
        self._items = item_rows.take(last_rows[kept_items])
        self._queries = Queries(np.arange(len(rows)), np.searchsorted(kept_items, positive_items))

    def rank_items(self, predictor: Predictor) -> RankedSample:
        """Returns the ranks under an exported model."""
        positives, items = (
            encode_logged_values(predictor, convert_block(block, self._schema, predictor.schema))
            for block in (self._positives, self._items)
        )
        model = predictor.model
        embed = make_embedder(model.family, predictor.schema, predictor.stored_weights)
        ranks = self._queries.compute_ranks(embed(positives, False), embed(items, True))
        logits = predictor.score(positives).astype(np.float64)
        return RankedSample(model.task, self._sample, logits, ranks, len(self._items))


def _hash_items(block: Block, schema: Schema) -> np.ndarray:
    """Returns a hash of each row's candidate tokens or, without any, of its candidate numbers."""
    keys = [
        hash_tokens(cells)
        for name, cells in zip(schema.text_columns, block.get_text_columns(), strict=True)
        if name in schema.candidate_columns
    ]
    keys = keys or [
        pd.util.hash_array(numbers).view(np.int64)
        for name, numbers in zip(schema.numeric_columns, block.numbers, strict=True)
        if name in schema.candidate_columns
    ]
    return combine_keys(keys)
