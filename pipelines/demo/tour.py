"""`ffm demo`: trains and evaluates a model on a generated click log."""

import logging
import os
import tempfile
from typing import Any

import yaml

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError
from ffm_model.storage import files
from pipelines.demo.synthetic import ClickLog
from pipelines.preprocessing.commands import fit
from pipelines.scoring.evaluate import evaluate

_DEMO_ROWS = {"train": 200_000, "test": 50_000}

_log = logging.getLogger(__name__)


def demo(output: PathLike | None = None) -> dict[str, Any]:
    """Generates a click log, fits a model and returns its metrics on unseen rows.

    `planted_loss` is the loss of the true model.

    Args:
        output: A new or empty directory. By default, a temporary one that is not deleted.

    Example:
        >>> demo("tour")["auc"]
    """
    directory = files.make_directory(
        files.normalize(output or tempfile.mkdtemp(prefix="ffm-demo-"))
    )
    if not files.is_local(directory) or os.listdir(directory):
        raise FfmError(f"The demo needs a new or empty local directory, which {directory} is not.")
    click_log = ClickLog()
    schema_path = files.join(directory, "schema.yaml")
    train_path = files.join(directory, "train.csv")
    test_path = files.join(directory, "test.csv")
    run_directory = files.join(directory, "run")
    _log.info("Generating a click log in %s.", directory)
    files.write(schema_path, yaml.safe_dump(click_log.schema(), sort_keys=False).encode())
    click_log.write_csv(train_path, _DEMO_ROWS["train"], seed=1)
    planted_loss = click_log.write_csv(test_path, _DEMO_ROWS["test"], seed=2)
    fit(schema_path, train_path, run_directory)
    return evaluate(run_directory, test_path) | {"planted_loss": planted_loss, "folder": directory}
