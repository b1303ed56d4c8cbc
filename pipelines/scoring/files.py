"""Scores raw files in Beam, for `predict`, `evaluate`, `compare` and `recommend`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import apache_beam as beam

from ffm_model.config.errors import FfmError
from ffm_model.decoding.decode import DecodeOptions
from ffm_model.models.tasks.base import create_task
from ffm_model.storage.versions import read_model_info
from pipelines.readers.listing import Patterns, match_files
from pipelines.readers.read import ReadFiles
from pipelines.readers.sources.catalog import open_sources
from pipelines.runtime.runner import Runner
from pipelines.runtime.scratch import Scratch
from pipelines.scoring.score import PredictorDoFn


class FilesToScore:
    """Input files whose columns have been checked against one or more models.

    `info`, `schema` and `task` are those of the last of `model_paths`.
    """

    def __init__(
        self,
        runner: Runner,
        model_paths: Sequence[str],
        patterns: Patterns,
        includes_label: bool,
        keep: Sequence[str] = (),
        excluded_columns: frozenset[str] = frozenset(),
        keep_if_present: Sequence[str] = (),
        keep_numeric: Sequence[str] = (),
    ) -> None:
        self._model_paths = model_paths
        self.info = read_model_info(model_paths[-1])
        self.schema = self.info.data_schema
        other_schemas = tuple(read_model_info(path).data_schema for path in model_paths[:-1])
        for other in other_schemas:
            if other.objective != self.schema.objective:
                raise FfmError(
                    "The models are for different tasks: "
                    f"{other.objective} and {self.schema.objective}."
                )
        self.task = create_task(self.schema, self.info.label_scale)
        self.decode_options = DecodeOptions(
            self.schema,
            self.task.read_labels if includes_label else None,
            keep=(*keep, *keep_numeric),
            keep_numeric=tuple(keep_numeric),
            keep_if_present=tuple(keep_if_present),
            excluded_columns=excluded_columns,
            other_schemas=other_schemas,
            default_decimal=self.info.decimal,
        )
        self.files = match_files(patterns)
        runner.check_paths([*model_paths, *(file.path for file in self.files)])
        self.sources = open_sources(
            self.files, self.schema.input, self.decode_options.selection, self.info.decimal
        )

    def score_blocks(
        self, scratch: Scratch, score_block: Callable[..., Any], *side_inputs: Any
    ) -> beam.PTransform:
        """Returns a root transform that maps `score_block(predictors, block, *side_inputs)`."""
        read_files = ReadFiles(scratch, self.sources, self.decode_options)
        return read_files | "Score" >> self.map_with_predictors(scratch, score_block, *side_inputs)

    def map_with_predictors(
        self, scratch: Scratch, function: Callable[..., Any], *side_inputs: Any
    ) -> beam.PTransform:
        """Returns a transform that maps `function(predictors, element, *side_inputs)`."""
        return beam.ParDo(_ScoreBlockFn(self._model_paths, scratch, function), *side_inputs)


class _ScoreBlockFn(PredictorDoFn):
    def __init__(
        self, model_paths: Sequence[str], scratch: Scratch, score_block: Callable[..., Any]
    ) -> None:
        super().__init__(*model_paths)
        self._scratch = scratch
        self._score_block = score_block

    def setup(self) -> None:
        with self._scratch.record_errors():
            super().setup()

    def process(self, element: Any, *side_inputs: Any) -> Iterator[Any]:
        with self._scratch.record_errors():
            yield self._score_block(self.predictors, element, *side_inputs)
