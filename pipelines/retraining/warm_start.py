"""Saves a version's training state, and restores it for vocabularies that have grown."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ffm_model.config.errors import FfmError
from ffm_model.config.features import UNSEEN, Features
from ffm_model.config.manifest import ModelInfo
from ffm_model.decoding.block import Block
from ffm_model.machine import run_in_chunks
from ffm_model.models.families.base import create_family
from ffm_model.models.weights import Weights
from ffm_model.storage import checkpoint, files
from ffm_model.training.optimizer import TrainingState, make_initial_accumulators


@dataclasses.dataclass(frozen=True)
class Parent:
    """The version that a warm start continues from."""

    info: ModelInfo
    features_path: str
    checkpoint_path: str

    def load_state(self, features: Features) -> tuple[TrainingState, np.ndarray]:
        """Returns its state and its feature counts, for `features` that extend its own."""
        return expand_state(checkpoint.load(self.checkpoint_path), self.info, features)


def save_state(path: str, state: TrainingState, counts: np.ndarray) -> None:
    """Writes the weights, AdaGrad's accumulators, and each feature's row count so far."""
    groups = {  # These names are part of the checkpoint format.
        "weights": state.weights,
        "squares": state.accumulators,
        "counts": {"counts": counts},
    }
    header = checkpoint.CheckpointHeader(
        groups={name: tuple(arrays) for name, arrays in groups.items()}
    )
    checkpoint.save(path, header, groups.__getitem__)


def expand_state(
    groups: dict[str, Weights], parent: ModelInfo, features: Features
) -> tuple[TrainingState, np.ndarray]:
    """Lays out a checkpoint's `groups` for vocabularies that have had tokens appended.

    A new token starts from its field's unseen feature, which is how the parent scores it.
    """
    old_sizes = np.array(parent.field_sizes)
    old_offsets = np.cumsum(old_sizes) - old_sizes
    field_indices = np.repeat(np.arange(len(features.sizes)), features.sizes)
    local_indices = np.arange(len(field_indices)) - features.offsets[field_indices]
    is_old = local_indices < old_sizes[field_indices]
    source_ids = old_offsets[field_indices] + np.where(is_old, local_indices, UNSEEN)

    family = create_family(parent.data_schema, parent.field_sizes, parent.settings, parent.pairs)
    weights = groups.pop("weights")
    accumulators = groups["squares"]
    initial_accumulators = make_initial_accumulators(
        family.parameters, len(old_sizes), len(source_ids)
    )
    for name, parameter in family.parameters.items():
        if parameter.per_feature:
            weights[name] = _gather_rows(weights[name], source_ids)
            accumulators[name] = np.where(
                is_old, accumulators[name][source_ids], initial_accumulators[name]
            )
    counts = np.where(is_old, groups["counts"]["counts"][source_ids], 0)
    return TrainingState(weights, accumulators), counts


def load_holdout_rows(path: str) -> Block:
    """Reads the rows that a version of release 0.2.0 held out and was never trained on."""
    try:
        table = pq.ParquetFile(pa.BufferReader(files.read(path))).read()
    except (OSError, pa.ArrowInvalid):
        raise FfmError(f"{path} is damaged. Delete it to continue without its rows.") from None
    return Block.from_arrow(table.combine_chunks().to_batches()[0])


def _gather_rows(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns `table[indices]`, copied on every core."""
    result = np.empty((len(indices), *table.shape[1:]), table.dtype)
    run_in_chunks(
        lambda chunk: np.copyto(result[chunk], table[indices[chunk]]),
        len(result),
        result[:1].nbytes,
    )
    return result
