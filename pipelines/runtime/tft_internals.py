"""Every reliance on tf.Transform's undocumented behavior. Each has a test."""

import contextlib
import dataclasses
import functools
import json
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from ffm_model.storage import files


@contextlib.contextmanager
def _preserve_keras_version() -> Iterator[None]:
    """Importing tf.Transform would switch the whole process's `tf.keras` to Keras 2.

    It sets TF_USE_LEGACY_KERAS, which `tf.keras` reads on first use, but does not need Keras 2.
    """
    was_set = "TF_USE_LEGACY_KERAS" in os.environ
    getattr(tf.keras, "version", None)  # Loads `tf.keras` before the variable is set.
    yield
    if not was_set:
        del os.environ["TF_USE_LEGACY_KERAS"]


with _preserve_keras_version():
    import tensorflow_transform as tft
    import tensorflow_transform.beam as tft_beam
    from tensorflow_transform.tf_metadata import metadata_io

_download_lock = threading.Lock()

__all__ = [
    "GraphDirectory",
    "metadata_io",
    "save_graph",
    "save_vocabulary_names",
    "tft",
    "tft_beam",
]


def save_graph(
    directory: str, function: Callable[[Any], Any], inputs: Mapping[str, Any], table: Any
) -> None:
    """Saves a `preprocessing_fn` that uses a lookup `table`, as `AnalyzeDataset` would.

    That transform gets its constants from analyzers, which receive each string as a Python
    object, whereas ours are counted on Arrow blocks. `TransformDataset` needs only a SavedModel
    with a `transform_fn`.
    """
    module = tf.Module()
    module.table = table
    module.transform_fn = tf.function(function, input_signature=[dict(inputs)], autograph=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    with files.stage_directory(directory) as local_directory:
        tf.saved_model.save(module, local_directory, signatures={}, options=options)


@dataclasses.dataclass
class GraphDirectory:
    """A saved graph's directory, which unpickles on a worker as the path of a local copy.

    `TransformDataset` takes the path as a side input, and passes it to TensorFlow unchanged. The
    `cache_key` tells apart two graphs that were saved to the same directory.
    """

    directory: str
    cache_key: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_local_graph_path, (self.directory, self.cache_key)


@functools.lru_cache(4)
def _copy_graph(directory: str, cache_key: str) -> files.LocalCopy:
    return files.LocalCopy(directory)


def _get_local_graph_path(directory: str, cache_key: str) -> str:
    with _download_lock:
        return _copy_graph(directory, cache_key).path


def save_vocabulary_names(transform_dir: str, assets: Mapping[str, str]) -> None:
    """Writes the map from vocabulary names to asset files that `vocabulary_by_name` reads."""
    output = tft.TFTransformOutput
    path = files.join(transform_dir, output.TRANSFORMED_METADATA_DIR, output.ASSET_MAP)
    files.write(path, json.dumps(dict(assets)).encode())
