import keras
import numpy as np
import pytest
import tensorflow as tf

from ffm_model import FieldAwareInteraction
from ffm_model.storage.records import read_manifest, read_records
from tests.helpers import compute_naive_logit, make_random_problem


@pytest.mark.parametrize("row_format", ["plain", "values", "multi"])
def test_the_layer_equals_a_naive_loop_over_pairs(row_format):
    weights, row_lists, _ = make_random_problem(5, 3, 5, row_format)
    layer = FieldAwareInteraction([5] * 5, k=3)
    layer.latent.assign(weights["latent"])
    ids = tf.ragged.constant([[feature_id for _, feature_id, _ in row] for row in row_lists])
    values = tf.ragged.constant([[value for _, _, value in row] for row in row_lists])
    only_pairs = weights | {"bias": 0, "linear": np.zeros(25)}
    expected = [[compute_naive_logit(only_pairs, row, 5)] for row in row_lists]
    np.testing.assert_allclose(layer(ids, values), expected, atol=1e-5)
    padded = (ids.to_tensor(), None if row_format == "plain" else values.to_tensor())
    np.testing.assert_allclose(layer(*padded), expected, atol=1e-5)


def read_dataset(run, split):
    batches = read_records(run, split, 128)
    return batches.map(lambda batch: ((batch["ids"], batch["values"]), batch["label"]))


def test_the_layer_trains_on_records_and_is_saved_and_reloaded(mixed_run, tmp_path):
    ids = keras.Input([None], dtype="int32", ragged=True)
    values = keras.Input([None], ragged=True)
    layer = FieldAwareInteraction(read_manifest(str(mixed_run)).field_sizes, k=4)
    model = keras.Model([ids, values], layer(ids, values))
    model.compile(keras.optimizers.Adam(0.05), keras.losses.BinaryCrossentropy(from_logits=True))
    history = model.fit(read_dataset(mixed_run, "train"), epochs=2, verbose=0, shuffle=False)
    assert history.history["loss"][-1] < 0.55  # It starts at 0.69.
    model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    valid = read_dataset(mixed_run, "valid")
    np.testing.assert_array_equal(
        reloaded.predict(valid, verbose=0), model.predict(valid, verbose=0)
    )


@pytest.fixture(params=["mixed_float16", "mixed_bfloat16"])
def mixed_precision(request):
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(request.param)
    yield
    keras.config.set_dtype_policy(previous)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_mixed_precision_keeps_ids_exact_and_the_gradient_sparse(mixed_precision, dtype):
    ids = np.array([[2049, 3001], [2051, 5999]])
    layer = FieldAwareInteraction([3000, 3000], k=2, initializer="normal")
    inputs = keras.Input([2], dtype=dtype)
    model = keras.Model(inputs, layer(inputs))
    latent = layer.latent.numpy()
    expected = (latent[ids[:, 0], 1] * latent[ids[:, 1], 0]).sum(axis=1, keepdims=True) / 2
    np.testing.assert_allclose(model(ids), expected, rtol=1e-3)
    with tf.GradientTape() as tape:
        output = layer(ids.astype(dtype))
    assert isinstance(tape.gradient(output, layer.latent), tf.IndexedSlices)


def test_ids_that_an_outer_model_has_rounded_are_rejected(mixed_precision):
    layer = FieldAwareInteraction([3000, 3000], k=2)

    class Outer(keras.Model):
        def call(self, ids):
            return layer(ids)

    with pytest.raises(ValueError, match=r"float16, which rounds integers"):
        Outer()(np.array([[2049, 3001]], np.float32))
    with pytest.raises(ValueError, match="ids go up to 5,999"):
        layer(keras.Input([2], dtype="float16"))
