"""Statistics of the rows that were read, used and rejected."""

import collections
import dataclasses
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from ffm_model.config.errors import FfmError
from ffm_model.config.manifest import RowCounts
from ffm_model.decoding.block import Block
from ffm_model.evaluation.coverage import add_coverage_counts

MAX_EXAMPLES = 3


class ImpressionTotals(NamedTuple):
    """Totals over impressions. A row that is not aggregated counts as one impression."""

    impressions: float = 0.0
    clicks: float = 0.0
    weight: float = 0.0
    square_weight: float = 0.0

    @classmethod
    def from_block(cls, block: Block) -> Self:
        """Sums a block's rows."""
        impressions = block.impressions
        squared_weights = block.weights**2 / np.where(impressions, impressions, 1)
        return cls(
            impressions=float(impressions.sum()),
            clicks=float((impressions * block.labels).sum()),
            weight=float(block.weights.sum()),
            square_weight=float(squared_weights.sum()),
        )


@dataclasses.dataclass
class RowStatistics:
    """Mergeable statistics of some rows.

    They are passed with the data, since a runner's counters can count a retried bundle twice.

    Attributes:
        read: The number of rows read.
        reasons: The number of rejected rows for each reason.
        examples: The first rejected rows, from `ReadBlock.get_rejected_rows`.
        negatives: A `(path, label)` pair for each encoding of the negative class, 0 or -1.
        totals: The totals of the usable rows.
        coverage_counts: The fields' counts of missing and out-of-vocabulary values.
    """

    read: int = 0
    reasons: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    examples: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    negatives: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    totals: ImpressionTotals = dataclasses.field(default_factory=ImpressionTotals)
    coverage_counts: list[int] = dataclasses.field(default_factory=list)

    @classmethod
    def merge(cls, all_statistics: Iterable[Self]) -> Self:
        """Sums statistics, keeping the earliest examples."""
        merged = cls()
        for statistics in all_statistics:
            merged.read += statistics.read
            merged.reasons += statistics.reasons
            merged.examples += statistics.examples
            merged.negatives |= statistics.negatives
            merged.totals = ImpressionTotals(*map(operator.add, merged.totals, statistics.totals))
            merged.coverage_counts = add_coverage_counts(
                [merged.coverage_counts, statistics.coverage_counts]
            )
        merged.examples.sort(key=lambda row: (row["file"], row.get("from_byte", 0), row["line"]))
        del merged.examples[MAX_EXAMPLES:]
        return merged

    def get_row_counts(self, sampled_out: int = 0) -> RowCounts:
        """Returns the row counts, given that downsampling dropped `sampled_out` usable rows."""
        rejected = self.reasons.total()
        return RowCounts(
            read=self.read,
            used=self.read - rejected - sampled_out,
            rejected=rejected,
            sampled_out=sampled_out,
            rejected_by_reason=dict(self.reasons.most_common()),
        )

    def describe_rejected_rows(self) -> str:
        """Returns indented lines that give the most common reasons and a few examples."""
        lines = [f"{count:,}: {reason}" for reason, count in self.reasons.most_common(5)]
        for example in self.examples:
            value = "" if example["value"] is None else f" ({example['value']!r})"
            location = f"line {example['line']}"
            if "from_byte" in example:
                location += f" from byte {example['from_byte']}"
            lines.append(f"{example['file']} {location}{value}: {example['text']!r:.200}")
        return "".join(f"\n  {line}" for line in lines)

    def check_usable(self, role: str, max_rejected_fraction: float, hint: str = "") -> None:
        """Raises if there is no usable row, too many are rejected, or a file has three classes.

        Args:
            role: What the error calls the files, such as "training".
            max_rejected_fraction: The schema's `max_rejected_share`.
            hint: A sentence to append, such as where the rejected rows were written.
        """
        if not self.read:
            raise FfmError(f"The {role} files hold no rows. Check that they are complete.")
        rejected_count = self.reasons.total()
        if rejected_count == self.read:
            raise FfmError(
                f"None of the {self.read:,} rows of the {role} files can be used.{hint}"
                + self.describe_rejected_rows()
            )
        if rejected_count > max_rejected_fraction * self.read:
            raise FfmError(
                f"{rejected_count:,} of the {self.read:,} rows of the {role} files cannot be used, "
                f"which is over the schema's max_rejected_share of {max_rejected_fraction:g}.{hint}"
                + self.describe_rejected_rows()
            )
        for path, _ in sorted(self.negatives):
            if {(path, 0), (path, -1)} <= self.negatives:
                raise FfmError(
                    f"{path} has both 0 and -1 as labels. Say what they mean, as in "
                    "`label: {column: ..., positive: [1], negative: [0, -1]}`."
                )
