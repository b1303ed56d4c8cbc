"""The loader of a model that was logged to MLflow. Logged models store this module's name."""

from ffm_model.inference.predictor import Predictor


def _load_pyfunc(data_path: str) -> Predictor:
    """`mlflow.pyfunc.load_model` calls this by name, with its local copy of the SavedModel."""
    return Predictor(data_path)
