"""The model, its training and its serving, none of which needs Beam. See docs/python.md."""

from typing import TYPE_CHECKING

from ffm_model.startup import make_lazy_getattr

if TYPE_CHECKING:
    from ffm_model.inference.predictor import Predictor as Predictor
    from ffm_model.inference.predictor import load as load
    from ffm_model.models.layer import FieldAwareInteraction as FieldAwareInteraction

__getattr__ = make_lazy_getattr(
    __name__,
    {
        "FieldAwareInteraction": "ffm_model.models.layer",
        "Predictor": "ffm_model.inference.predictor",
        "load": "ffm_model.inference.predictor",
    },
)
