"""Writes a run's scalars for TensorBoard."""

import time

import tensorflow as tf

from ffm_model.config.history import History
from ffm_model.storage import files


def write_scalars(directory: str, history: History) -> None:
    """Writes each evaluation's metrics. The step is the number of rows trained on so far."""
    now = time.time()
    step = 0
    path = files.join(files.make_directory(directory), f"events.out.tfevents.{now:.0f}.ffm")
    with files.stage_file(path) as local_path, tf.io.TFRecordWriter(local_path) as writer:
        header = tf.compat.v1.Event(wall_time=now, file_version="brain.Event:2")
        writer.write(header.SerializeToString())
        for evaluation in history.checks:
            step += evaluation.rows
            event = tf.compat.v1.Event(wall_time=now, step=step)
            for tag in ("train_loss", "valid_loss", "valid_auc"):
                value = getattr(evaluation, tag)
                if value is not None:
                    event.summary.value.add(tag=tag, simple_value=value)
            writer.write(event.SerializeToString())
