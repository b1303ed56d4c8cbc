"""An input column with another system's scores, which `compare` takes in place of a model."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from ffm_model.config.errors import FfmError
from ffm_model.decoding.cells import as_numbers
from ffm_model.decoding.row_errors import RowErrors
from ffm_model.inference.predictor import Predictor
from pipelines.readers.read import ReadBlock

_PREFIX = "column:"


@dataclasses.dataclass(frozen=True)
class ScoreColumn:
    """The column `name`, which is the old side of a comparison at `index` 0, or the new at 1."""

    name: str
    index: int

    @classmethod
    def find(cls, sides: Sequence[Any]) -> Self | None:
        """Returns the side that is written `column:NAME`, if there is one."""
        columns = [
            cls(side.removeprefix(_PREFIX), index)
            for index, side in enumerate(sides)
            if isinstance(side, str) and side.startswith(_PREFIX)
        ]
        if len(columns) == len(sides):
            raise FfmError(
                f"{_PREFIX}{columns[0].name} can only be compared with a model, whose schema "
                "defines the label and the task. Use `ffm compare`, with a model as one side."
            )
        return columns[0] if columns else None

    def score_rows(self, predictor: Predictor, read: ReadBlock) -> list[np.ndarray]:
        """Returns both sides' logits, and rejects the rows that have no valid score."""
        cells = read.raw.columns[self.name]
        errors = RowErrors(len(cells))
        decimal = read.raw.decimal or predictor.decode_options.decimal
        scores = as_numbers(cells, self.name, errors, decimal)
        errors.reject_rows(np.isnan(scores), f"the score {self.name!r} is missing")
        with np.errstate(over="ignore"):
            column_logits = predictor.model.task.inverse_link.invert(scores).astype(np.float32)
        reason = f"the score {self.name!r} is outside the range of a {predictor.output}"
        errors.reject_rows(~np.isfinite(column_logits), reason, pa.array(scores))
        read.decoded.merge_errors(errors)
        logits = [predictor.compute_logits(read.decoded)]
        logits.insert(self.index, column_logits[read.decoded.errors.usable])
        return logits
