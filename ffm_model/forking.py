"""Rejects work in a process that was forked after TensorFlow had started.

A fork copies none of TensorFlow's threads, so an operation that uses them would wait forever.
"""

import os

from ffm_model.config.errors import FfmError
from ffm_model.tensorflow_internals import is_runtime_started

_has_lost_threads = False


def check_not_forked() -> None:
    """Raises FfmError if TensorFlow cannot run in this process."""
    if _has_lost_threads:
        raise FfmError(
            "This process was forked after TensorFlow had started, and TensorFlow's threads do "
            "not survive a fork. Use multiprocessing's 'spawn' or 'forkserver' start method, or "
            "fork before loading or training a model."
        )


def _record_fork() -> None:
    global _has_lost_threads
    _has_lost_threads = is_runtime_started()


os.register_at_fork(after_in_child=_record_fork)
