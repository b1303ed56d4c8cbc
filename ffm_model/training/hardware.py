"""Chooses the back end and its sizes, and rejects a model that cannot fit."""

import dataclasses
import functools
import logging

import numpy as np
import tensorflow as tf

from ffm_model.config.errors import FfmError, InsufficientMemoryError
from ffm_model.config.manifest import Manifest
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.kernel.table import TableLayout
from ffm_model.machine import count_cores, format_size, get_available_memory
from ffm_model.models.families.base import Family, create_family
from ffm_model.models.tasks.base import Task, create_task
from ffm_model.startup import explain_missing_gpu
from ffm_model.tensorflow_internals import get_memory_limit
from ffm_model.training.backends.base import Backend
from ffm_model.training.backends.cpu import CpuBackend
from ffm_model.training.backends.xla import XlaBackend, estimate_variable_bytes
from ffm_model.training.optimizer import OptimizerConfig, TrainingState

# Less work than this gains nothing from another thread, and one thread is repeatable.
_MIN_PAIRS_PER_THREAD = 100_000_000
# Reading and stepping any row costs about as much as this many of its pairs.
_ROW_OVERHEAD = 500
_MIN_STEPS_PER_EPOCH = 100
_BATCH_SIZES = (32, 8192)
_MAX_NEURAL_BATCH_SIZE = 512
_MIN_DEVICE_BUFFER_BYTES = 64 << 20
_MAX_DEVICE_BUFFER_BYTES = 4 << 30
# The models' worth of host memory that checkpoints and the export need when training on a GPU.
_HOST_COPIES = 2
# The kernel's table, the two float16 ones, and each feature's counts.
_CPU_TABLES = 2.2
_TEMPORARIES = 4

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """Where training runs. `gpu_bytes` is 0 without a GPU."""

    backend: str
    threads: int
    batch_size: int
    gpu_bytes: int

    @classmethod
    def choose(cls, settings: Settings, num_rows: int, schema: Schema) -> "Hardware":
        """Fills in the settings that are unset."""
        num_fields = len(schema.fields)
        schema.check_catalog_fields()
        if schema.ranks_catalog and not create_family(schema, [], settings, []).has_side_vectors:
            raise FfmError(
                f"The {schema.task} task cannot rank a catalog with a {settings.model} model, "
                "whose score is not a dot product. Choose ffm or fm."
            )
        uses_kernel = has_kernel(settings, schema)
        if settings.backend == "cpu" and not uses_kernel:
            raise FfmError(
                f"The cpu back end cannot train a {settings.model} model for the {schema.task} "
                "task. Remove that setting."
            )
        gpu_bytes = _get_gpu_bytes() if settings.backend != "cpu" else 0
        backend = "xla" if settings.backend == "xla" or gpu_bytes or not uses_kernel else "cpu"
        useful_threads = max(1, num_rows * (num_fields**2 + _ROW_OVERHEAD) // _MIN_PAIRS_PER_THREAD)
        threads = settings.threads or min(count_cores(), useful_threads)
        batch_size = int(
            np.clip(1 << (num_rows // _MIN_STEPS_PER_EPOCH // 2).bit_length(), *_BATCH_SIZES)
        )
        if (
            not uses_kernel
        ):  # A neural layer needs many steps, and a CPU gains little from long ones.
            batch_size = min(batch_size, _MAX_NEURAL_BATCH_SIZE * (4 if gpu_bytes else 1))
        return cls(backend, threads, settings.batch_size or batch_size, gpu_bytes)

    def __str__(self) -> str:
        if self.backend == "cpu":
            return f"{self.threads} CPU thread{'s' if self.threads > 1 else ''}"
        return f"XLA on the {'GPU' if self.gpu_bytes else 'CPU'}, in batches of {self.batch_size:,}"

    def make_backend(
        self,
        family: Family,
        task: Task,
        state: TrainingState,
        optimizer_config: OptimizerConfig,
        counts: np.ndarray,
    ) -> Backend:
        """Allocates the model."""
        if self.backend == "cpu":
            assert task.kernel_loss
            return CpuBackend(state, optimizer_config, counts, self.threads, task.kernel_loss)
        spare_bytes = self.gpu_bytes - estimate_variable_bytes(family)
        batch_size = self.find_batch_size(family)
        if batch_size < self.batch_size:
            _log.info("Batches have %s rows, so that they fit in memory.", f"{batch_size:,}")
        buffer = min(spare_bytes // 4, get_available_memory() // 8, _MAX_DEVICE_BUFFER_BYTES)
        return XlaBackend(
            family, task, state, optimizer_config, batch_size, max(buffer, _MIN_DEVICE_BUFFER_BYTES)
        )

    def find_batch_size(self, family: Family) -> int:
        """Halves the batch until its temporaries take at most half of what the model leaves."""
        memory = self.gpu_bytes or get_available_memory()
        spare_bytes = (memory - estimate_variable_bytes(family)) // 2
        batch_size = self.batch_size
        while batch_size > 1 and batch_size * _estimate_row_bytes(family) > spare_bytes:
            batch_size //= 2
        return batch_size

    def check_memory(self, manifest: Manifest, settings: Settings, announce: bool = True) -> None:
        """Logs the model's size, and raises if it cannot fit."""
        sizes = dict(zip(manifest.data_schema.fields, manifest.field_sizes, strict=True))
        family = create_family(manifest.data_schema, manifest.field_sizes, settings)
        is_cross_fitted = family.base is not None
        family = family.base or family
        feature_count = family.num_features
        model_bytes = 4 * family.count_floats()
        required_bytes = estimate_variable_bytes(family) + self.find_batch_size(
            family
        ) * _estimate_row_bytes(family)
        if not self.gpu_bytes:
            required_bytes += (
                model_bytes  # A checkpoint's or the export's copy shares the same memory.
            )
        if self.backend == "cpu" and family.kernel_layout:
            row_bytes = (
                4
                * TableLayout.from_sizes(
                    len(sizes), family.kernel_layout.slot_count, settings.k
                ).row_size
            )
            required_bytes = int(_CPU_TABLES * feature_count * row_bytes)
        if is_cross_fitted and not self.gpu_bytes:
            required_bytes += model_bytes  # One model is kept while another trains.
        available_bytes = get_available_memory()
        if self.gpu_bytes and _HOST_COPIES * model_bytes > available_bytes:
            required_bytes = _HOST_COPIES * model_bytes
        elif self.gpu_bytes:
            available_bytes = self.gpu_bytes
        summary = (
            f"The model has {feature_count:,} features in {len(sizes)} fields and takes "
            f"{format_size(model_bytes)}; training needs about {format_size(required_bytes)}"
        )
        if required_bytes > available_bytes:
            largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
            raise InsufficientMemoryError(
                f"{summary}, but {format_size(available_bytes)} is free. Lower --k (now "
                f"{settings.k}), use --model fm, or preprocess again with a higher min_count, a "
                "lower max_size or fewer hash_buckets on the largest fields: "
                + ", ".join(f"{name!r} ({sizes[name]:,})" for name in largest)
                + ". For `retrain`, k and model go under `settings`."
            )
        if announce:
            _log.info("%s.", summary)


def has_kernel(settings: Settings, schema: Schema) -> bool:
    """Whether the CPU kernel can train this model."""
    family = create_family(schema, [], settings, [])
    family = family.base or family
    return family.kernel_layout is not None and create_task(schema).kernel_loss is not None


def _estimate_row_bytes(family: Family) -> int:
    """Returns a row's memory in a step: its gathered weights, products and gradients."""
    return _TEMPORARIES * 4 * family.count_floats_per_row()


def _get_gpu_bytes() -> int:
    if not tf.config.get_visible_devices("GPU"):
        _warn_of_missing_gpu()
        return 0
    return get_memory_limit("GPU")


@functools.cache
def _warn_of_missing_gpu() -> None:
    reason = None if tf.config.list_physical_devices("GPU") else explain_missing_gpu()
    if reason:
        _log.warning("This machine has NVIDIA's driver, but TensorFlow found no GPU: %s.", reason)
