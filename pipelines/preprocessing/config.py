"""The configuration that the Analyze, Transform and Write stages share."""

import dataclasses
from collections.abc import Callable

from ffm_model.config.manifest import TRAIN
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from pipelines.preprocessing.parts import PartLoader
from pipelines.runtime.scratch import Scratch


@dataclasses.dataclass(frozen=True)
class RecordsConfig:
    """Describes the records and the transform graph that a job writes to `directory`.

    Attributes:
        fingerprint: Identifies the input, so that an interrupted command can reuse the records.
        decimal: The decimal mark that was detected in the input files.
        vocabulary_splits: The splits that the model will train on, TRAIN first. Tokens are counted
            in all of them. Bins are fitted on TRAIN alone, since they depend on labels.
        frozen_path: The path of earlier features, whose vocabularies only grow.
        convert: Gives a block the schema's columns, if it was decoded for another schema.
        include_raw_graph: Whether to save the graph on raw columns too.
    """

    scratch: Scratch
    schema: Schema
    directory: str
    fingerprint: str
    decimal: str | None
    vocabulary_splits: tuple[str, ...] = (TRAIN,)
    frozen_path: str | None = None
    convert: Callable[[Block], Block] | None = None
    include_raw_graph: bool = True

    def make_loader(self) -> PartLoader:
        """Returns the loader that both the analysis and the encoding read parts with."""
        return PartLoader(self.schema.rate_to_sample, self.convert)
