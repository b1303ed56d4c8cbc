"""The commands of `ffm` as functions, Beam transforms and estimators. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING

from ffm_model.config.errors import BadDay as BadDay
from ffm_model.config.errors import CandidateRefused as CandidateRefused
from ffm_model.config.errors import FfmError as FfmError
from ffm_model.config.errors import MachineError as MachineError
from ffm_model.startup import make_lazy_getattr

# The first import of the subpackage `demo` binds it here, which would shadow the function `demo`.
# Importing it now, and deleting that binding, leaves the name to the lazy export.
importlib.import_module("pipelines.demo")
del globals()["demo"]

if TYPE_CHECKING:
    from ffm_model.evaluation.inline import read_report as read_report
    from ffm_model.serving.app import make_app as make_app
    from ffm_model.serving.process import serve as serve
    from ffm_model.storage.records import read_records as read_records
    from ffm_model.training.train import train as train
    from pipelines.demo.tour import demo as demo
    from pipelines.estimators.classifier import FFMClassifier as FFMClassifier
    from pipelines.estimators.regressor import FFMRegressor as FFMRegressor
    from pipelines.preprocessing.commands import fit as fit
    from pipelines.preprocessing.commands import preprocess as preprocess
    from pipelines.preprocessing.preprocess import Preprocess as Preprocess
    from pipelines.retraining.retrain import retrain as retrain
    from pipelines.retraining.store import rollback as rollback
    from pipelines.retraining.store import versions as versions
    from pipelines.schema_inference.draft import init as init
    from pipelines.scoring.compare import compare as compare
    from pipelines.scoring.evaluate import evaluate as evaluate
    from pipelines.scoring.explain import explain as explain
    from pipelines.scoring.export import export as export
    from pipelines.scoring.predict import predict as predict
    from pipelines.scoring.recommend import recommend as recommend
    from pipelines.scoring.score import Score as Score
    from pipelines.tuning.tune import tune as tune

__getattr__ = make_lazy_getattr(
    __name__,
    {
        "FFMClassifier": "pipelines.estimators.classifier",
        "FFMRegressor": "pipelines.estimators.regressor",
        "Preprocess": "pipelines.preprocessing.preprocess",
        "Score": "pipelines.scoring.score",
        "compare": "pipelines.scoring.compare",
        "demo": "pipelines.demo.tour",
        "evaluate": "pipelines.scoring.evaluate",
        "explain": "pipelines.scoring.explain",
        "export": "pipelines.scoring.export",
        "fit": "pipelines.preprocessing.commands",
        "init": "pipelines.schema_inference.draft",
        "make_app": "ffm_model.serving.app",
        "predict": "pipelines.scoring.predict",
        "preprocess": "pipelines.preprocessing.commands",
        "read_records": "ffm_model.storage.records",
        "read_report": "ffm_model.evaluation.inline",
        "recommend": "pipelines.scoring.recommend",
        "retrain": "pipelines.retraining.retrain",
        "rollback": "pipelines.retraining.store",
        "serve": "ffm_model.serving.process",
        "train": "ffm_model.training.train",
        "tune": "pipelines.tuning.tune",
        "versions": "pipelines.retraining.store",
    },
)
