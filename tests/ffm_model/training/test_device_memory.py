import weakref

import pytest
import tensorflow as tf

from ffm_model.config.errors import MachineError
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.models.families.base import create_family
from ffm_model.storage.records import read_manifest
from ffm_model.training.backends.xla import XlaBackend
from ffm_model.training.dataset import Dataset
from ffm_model.training.hardware import Hardware
from ffm_model.training.loop import TrainingLoop

GIB = 1 << 30


def test_a_wide_batch_shrinks_to_fit_the_device():
    schema = Schema.load({"label": "y", "fields": {f"f{index}": "numeric" for index in range(200)}})
    family = create_family(schema, [40] * 200, Settings())
    sizes = [Hardware("xla", 1, 8192, gib * GIB).find_batch_size(family) for gib in (16, 160)]
    assert sizes == [1024, 8192]


def test_running_out_of_device_memory_is_reported_and_frees_the_variables(mixed_run, monkeypatch):
    variable_references = []

    def fail(backend, *_):
        variable_references.append(weakref.ref(backend._best["latent"]))
        raise tf.errors.ResourceExhaustedError(None, None, "OOM")

    monkeypatch.setattr(XlaBackend, "train", fail)
    settings = Settings(backend="xla", l2=0.02)
    with pytest.raises(MachineError, match="--backend cpu"):
        TrainingLoop(
            Dataset(str(mixed_run), read_manifest(str(mixed_run)), settings), settings
        ).run()
    assert variable_references[0]() is None
