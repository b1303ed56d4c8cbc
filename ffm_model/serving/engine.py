"""Answers many calls to one model as one batch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ffm_model.config.errors import FfmError
from ffm_model.inference.predictor import Predictor
from ffm_model.serving.protocol import DEFAULT_SIGNATURE, Call, RequestError, RequestParser

Outputs = dict[str, np.ndarray]
# Receives the logits of scored rows, and their missing and unseen counts.
Observe = Callable[[np.ndarray, list[int]], None]


class Engine:
    """A predictor's `model`, and the `protocol` that reads its requests."""

    def __init__(self, predictor: Predictor, observe: Observe | None = None) -> None:
        predictor.release_stored_weights()
        self._predictor = predictor
        self.model = predictor.model
        self.protocol = RequestParser(predictor.model)
        self.observe = observe

    def run_calls(self, calls: Sequence[Call]) -> list[Outputs | Exception]:
        """Returns each call's outputs or its error. Those of the default signature are batched."""
        batched_calls = [call for call in calls if call.signature == DEFAULT_SIGNATURE]
        batched_results = iter(self._answer_batch(batched_calls) if batched_calls else ())
        return [
            next(batched_results)
            if call.signature == DEFAULT_SIGNATURE
            else self._answer_batch([call])[0]
            for call in calls
        ]

    def _answer_batch(self, calls: Sequence[Call]) -> list[Outputs | Exception]:
        try:
            outputs = self._run_batch(calls)
        except Exception as error:
            if len(calls) == 1:
                return [RequestError(str(error)) if isinstance(error, FfmError) else error]
            middle = len(calls) // 2  # Bisection isolates the bad call at little cost to the rest.
            return self._answer_batch(calls[:middle]) + self._answer_batch(calls[middle:])
        if len(calls) == 1:
            return [outputs]
        [(name, scores)] = outputs.items()
        bounds = itertools.accumulate((call.row_count for call in calls), initial=0)
        return [{name: scores[start:stop]} for start, stop in itertools.pairwise(bounds)]

    def _run_batch(self, calls: Sequence[Call]) -> Outputs:
        signature = calls[0].signature
        value_lists = _concatenate_columns(calls, len(self.model.signatures[signature]))
        if signature not in (DEFAULT_SIGNATURE, "rank"):
            return self._predictor.call_signature(signature, value_lists)
        task = self.model.task
        row_count = sum(call.row_count for call in calls)
        if not row_count:
            return {task.output_name: np.zeros(0, task.output_dtype)}
        logits, coverage_counts = self._predictor.score_values(value_lists, row_count)
        if self.observe:
            self.observe(logits, coverage_counts)
        return {task.output_name: task.compute_outputs(logits)}


def _concatenate_columns(calls: Sequence[Call], column_count: int) -> list[list[Any]]:
    """Returns each column's values, over all the calls."""
    if len(calls) == 1 and not calls[0].by_row:
        return calls[0].cells
    values: list[Any] = []
    for call in calls:
        values += call.cells if call.by_row else itertools.chain(*zip(*call.cells, strict=True))
    return [values[index::column_count] for index in range(column_count)]
