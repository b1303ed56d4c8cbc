"""The server's tests cover the session callable, and the forking tests the runtime check."""

import tensorflow as tf

from ffm_model.tensorflow_internals import (
    add_optimization_barrier,
    get_memory_limit,
    open_record_reader,
)


def test_a_record_is_read_from_its_offset(tmp_path):
    path = str(tmp_path / "records")
    with tf.io.TFRecordWriter(path) as writer:
        writer.write(b"one")
        writer.write(b"two")
    record_bytes = 16 + 3
    assert open_record_reader(path).read(record_bytes) == (b"two", 2 * record_bytes)


def test_an_optimization_barrier_is_compiled_and_preserves_the_value():
    function = tf.function(
        lambda x: add_optimization_barrier(x + 1) * 2, jit_compile=True, autograph=False
    )
    inputs = tf.constant([1.0])
    assert function(inputs).numpy().tolist() == [4]
    assert "opt-barrier" in function.experimental_get_compiler_ir(inputs)(stage="hlo")


def test_a_device_has_a_memory_limit():
    assert get_memory_limit("CPU") > 0
