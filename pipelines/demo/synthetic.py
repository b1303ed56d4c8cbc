"""Generates click logs whose true probabilities are known, for the demo, tests and benchmarks."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipelines.runtime.hashing import mix_bits

_PLANTED_DIM = 2
_BIAS = -1.5
_MAIN_EFFECT_STDDEV = 0.8
_INTERACTION_STDDEV = 1.2
_DAILY_ROTATION_RADIANS = 0.03
_TOKEN_LIFETIME_DAYS = 30
_MIN_CARDINALITY_FOR_CHURN = 1000
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_ROWS_PER_WRITE = 250_000


@dataclasses.dataclass(frozen=True)
class ClickLog:
    """A source of rows whose clicks follow a planted field-aware model.

    Tokens are Zipf-distributed and numbers are heavy-tailed counts, some of them missing. The
    logit is a bias, an effect for each value, and a dot product for each of `num_pairs` pairs
    of fields. A value has an unrelated vector in each pair, which a plain FM cannot express.

    Attributes:
        cardinalities: The number of possible tokens in each categorical column.
        num_numeric: The number of numeric columns.
        num_pairs: The number of field pairs that interact.
        num_tags: If positive, a `tags` column holds one to five of this many tokens.
        skew: The Zipf exponent, above 0 and not 1. Lower values give a longer tail.
        day: Adds drift. Each day every effect rotates slightly toward an independent one, and
            in high-cardinality columns some tokens are replaced by new ones.
        seed: Fixes the planted model. The rows have a separate seed.
    """

    cardinalities: tuple[int, ...] = (2000, 500, 60, 25, 8, 4)
    num_numeric: int = 2
    num_pairs: int = 6
    num_tags: int = 0
    skew: float = 1.15
    day: int = 0
    seed: int = 0

    def schema(self) -> dict[str, Any]:
        """Returns the contents of a schema file for this log."""
        fields: dict[str, Any] = {f"n{i + 1}": "numeric" for i in range(self.num_numeric)}
        fields |= {f"c{i + 1}": "categorical" for i in range(len(self.cardinalities))}
        if self.num_tags:
            fields["tags"] = {"type": "categorical", "separator": "|"}
        return {"label": "click", "fields": fields}

    def draw_rows(self, num_rows: int, seed: int) -> tuple[pa.Table, np.ndarray]:
        """Returns rows and the true click probability of each."""
        rng = np.random.default_rng([self.seed, seed])
        columns, levels = self._draw_columns(rng, num_rows)
        logits = self._compute_logits(levels)
        if self.num_tags:
            columns["tags"], tag_logits = self._draw_tags(rng, num_rows, len(levels))
            logits += tag_logits
        probabilities = 1 / (1 + np.exp(-logits))
        clicks = (rng.random(num_rows) < probabilities).astype(np.int8)
        return pa.table({"click": clicks, **columns}), probabilities

    def write_csv(self, path: str, num_rows: int, seed: int) -> float:
        """Writes rows to a CSV file and returns the planted model's log loss on them."""
        total_loss = 0.0
        with open(path, "wb") as file:
            for start in range(0, num_rows, _ROWS_PER_WRITE):
                row_count = min(_ROWS_PER_WRITE, num_rows - start)
                rows, probabilities = self.draw_rows(row_count, (seed << 32) + start)
                options = pyarrow.csv.WriteOptions(
                    include_header=start == 0, quoting_style="none", quoting_header="none"
                )
                pyarrow.csv.write_csv(rows, file, options)
                clicked = rows["click"].to_numpy() == 1
                total_loss -= np.log(np.where(clicked, probabilities, 1 - probabilities)).sum()
        return total_loss / num_rows

    def _draw_columns(
        self, rng: np.random.Generator, num_rows: int
    ) -> tuple[dict[str, pa.Array], list[np.ndarray]]:
        """Returns the single-valued columns, and their levels: a log2 bucket or a token's id."""
        columns = {}
        levels = []
        for index in range(self.num_numeric):
            numbers = rng.lognormal(mean=index % 5, sigma=1.0 + index % 3 / 2, size=num_rows)
            counts = np.floor(numbers).astype(np.int64)
            is_missing = rng.random(num_rows) < (index % 4) / 10
            columns[f"n{index + 1}"] = pa.array(counts, mask=is_missing)
            levels.append(np.where(is_missing, 0, 1 + np.log2(1 + counts).astype(np.int64)))
        for index, cardinality in enumerate(self.cardinalities):
            token_ids = self._draw_ranks(rng, cardinality, num_rows)
            if cardinality >= _MIN_CARDINALITY_FOR_CHURN:
                phases = token_ids % _TOKEN_LIFETIME_DAYS
                generations = (self.day + phases) // _TOKEN_LIFETIME_DAYS
                token_ids += generations << 32
            columns[f"c{index + 1}"] = _format_tokens(token_ids, index)
            levels.append(token_ids)
        return columns, levels

    def _compute_logits(self, levels: list[np.ndarray]) -> np.ndarray:
        """Returns the sum of the bias, the main effects and the pairwise interactions."""
        main_effects = sum(
            self._compute_effects(field_levels, (self.seed, field))
            for field, field_levels in enumerate(levels)
        )
        logits = _BIAS + main_effects * _MAIN_EFFECT_STDDEV / np.sqrt(len(levels))
        all_pairs = np.transpose(np.triu_indices(len(levels), 1))
        pairs = np.random.default_rng(self.seed).permutation(all_pairs)[: self.num_pairs]
        for field, other_field in pairs:
            for dim in range(_PLANTED_DIM):
                left = self._compute_effects(levels[field], (self.seed, field, other_field, dim))
                right = self._compute_effects(
                    levels[other_field], (self.seed, other_field, field, dim)
                )
                logits += left * right * _INTERACTION_STDDEV / np.sqrt(len(pairs) * _PLANTED_DIM)
        return logits

    def _draw_tags(
        self, rng: np.random.Generator, num_rows: int, column_index: int
    ) -> tuple[pa.Array, np.ndarray]:
        """Returns the `tags` column and its term of each row's logit."""
        tag_counts = rng.integers(1, 6, num_rows)
        offsets = np.concatenate([[0], np.cumsum(tag_counts)])
        tag_ids = self._draw_ranks(rng, self.num_tags, offsets[-1])
        tag_lists = pa.ListArray.from_arrays(offsets, _format_tokens(tag_ids, column_index))
        effect_sums = np.add.reduceat(self._compute_effects(tag_ids, (self.seed, -1)), offsets[:-1])
        return pc.binary_join(tag_lists, "|"), effect_sums / tag_counts / 2

    def _compute_effects(self, levels: np.ndarray, key: tuple[int, ...]) -> np.ndarray:
        """Returns each level's parameter on `day`, in the parameter table that `key` identifies."""
        effects = _hash_to_uniform(levels, key)
        if not self.day:
            return effects
        angle = self.day * _DAILY_ROTATION_RADIANS
        return effects * np.cos(angle) + _hash_to_uniform(levels, (*key, 0)) * np.sin(angle)

    def _draw_ranks(self, rng: np.random.Generator, cardinality: int, size: int) -> np.ndarray:
        """Samples a power law on [1, cardinality + 1) by inverse transform sampling."""
        power = 1 - self.skew
        ranks = (1 + rng.random(size) * ((cardinality + 1) ** power - 1)) ** (1 / power)
        return ranks.astype(np.int64)


def _hash_to_uniform(levels: np.ndarray, key: tuple[int, ...]) -> np.ndarray:
    """Hashes each level to a uniform number of mean 0 and variance 1, so no table is stored."""
    salt = np.uint64(hash(tuple(map(int, key))) % 2**64)
    return (mix_bits(levels.astype(np.uint64) + salt) / 2.0**64 - 0.5) * np.sqrt(12)


def _format_tokens(token_ids: np.ndarray, column_index: int) -> pa.Array:
    """Hashes ids to eight hexadecimal digits, as anonymized logs do."""
    bits = mix_bits(token_ids.astype(np.uint64) + np.uint64(column_index << 40))
    digits = _HEX_DIGITS[(bits[:, None] >> np.arange(0, 32, 4, dtype=np.uint64)) & np.uint64(15)]
    return pa.array(digits.view("S8").ravel()).cast(pa.string())
