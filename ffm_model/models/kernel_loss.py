"""How a task describes its loss to the CPU kernel."""

import enum
import math
from typing import NamedTuple


class LossType(enum.IntEnum):
    """The losses that the kernel implements."""

    LOG = 0
    SQUARED = 1
    TWEEDIE = 2


class KernelLoss(NamedTuple):
    """A loss and its parameters.

    Attributes:
        min_logit, max_logit: The squared and Tweedie gradients are those at the clipped logit.
        logit_scale: For the Tweedie loss, the log of the mean is `logit * logit_scale`.
        power: The Tweedie variance power.
        dispersion: The Tweedie loss is `deviance / (2 * dispersion)`.
    """

    loss_type: LossType = LossType.LOG
    min_logit: float = -math.inf
    max_logit: float = math.inf
    logit_scale: float = 1.0
    power: float = 0.0
    dispersion: float = 1.0


LOG_LOSS = KernelLoss()
