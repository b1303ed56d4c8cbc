"""Suppresses TensorFlow's warning about an input name that is not a Python identifier.

It renames only a Python parameter. The signature keeps the name, such as `user.id`.
"""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def suppress_name_warnings() -> Iterator[None]:
    """Drops that warning within the block, and no other."""

    def keeps_record(record: logging.LogRecord) -> bool:
        return "is not a valid tf.function parameter name" not in str(record.msg)

    logger = logging.getLogger("absl")
    logger.addFilter(keeps_record)
    try:
        yield
    finally:
        logger.removeFilter(keeps_record)
