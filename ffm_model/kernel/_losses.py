"""Each `LossType`'s loss and gradient for one row, as the tasks define them in TensorFlow."""

import math

import numpy as np

from ffm_model.kernel._buffers import StepConstants, inline
from ffm_model.models.kernel_loss import LossType

_f32 = np.float32
_SQUARED = int(LossType.SQUARED)
_TWEEDIE = int(LossType.TWEEDIE)


@inline
def compute_loss(constants: StepConstants, logit: float, target: float) -> tuple[float, float]:
    """Returns a row's loss, and its gradient with respect to `logit`."""
    if constants.loss_type == _SQUARED:
        return _compute_squared_loss(constants, logit, target)
    if constants.loss_type == _TWEEDIE:
        return _compute_tweedie_loss(constants, logit, target)
    return _compute_log_loss(logit, target)


@inline
def _compute_log_loss(logit: float, target: float) -> tuple[float, float]:
    exponential = _f32(math.exp(-abs(logit)))
    positive_part = logit if logit > 0 else _f32(0)
    loss = positive_part - target * logit + _f32(math.log(_f32(1) + exponential))
    probability = (_f32(1) if logit > 0 else exponential) / (_f32(1) + exponential)
    return loss, probability - target


@inline
def _compute_squared_loss(
    constants: StepConstants, logit: float, target: float
) -> tuple[float, float]:
    clipped = _clip_logit(constants, logit)
    gradient = (clipped - target) * _f32(0.25)
    return _f32(2) * gradient * gradient + gradient * (logit - clipped), gradient


@inline
def _compute_tweedie_loss(
    constants: StepConstants, logit: float, target: float
) -> tuple[float, float]:
    # float64, since the deviance is a small difference of terms if the dispersion is low.
    log_mean = np.float64(_clip_logit(constants, logit)) * constants.logit_scale
    mean_exponent = 2 - np.float64(constants.power)
    target_exponent = 1 - np.float64(constants.power)
    mean_term = _apply_box_cox(log_mean, mean_exponent)
    target_term = _apply_box_cox(log_mean, target_exponent)
    half_deviance = mean_term - target * target_term
    if target > 0:
        log_target = math.log(np.float64(target))
        half_deviance += target * _apply_box_cox(log_target, target_exponent)
        half_deviance -= _apply_box_cox(log_target, mean_exponent)
    else:
        half_deviance += 1 / mean_exponent
    gradient = 1 + mean_exponent * mean_term - target * (1 + target_exponent * target_term)
    return (
        _f32(half_deviance / constants.dispersion),
        _f32(gradient * constants.logit_scale / constants.dispersion),
    )


@inline
def _apply_box_cox(log_value: float, exponent: float) -> float:
    """Returns `(value ** exponent - 1) / exponent`, whose limit at exponent 0 is `log_value`."""
    return math.expm1(exponent * log_value) / exponent if exponent else log_value


@inline
def _clip_logit(constants: StepConstants, logit: float) -> float:
    """Clips `logit`, but propagates NaN so that divergence is detected."""
    if logit < constants.min_logit:
        return constants.min_logit
    if logit > constants.max_logit:
        return constants.max_logit
    return logit
