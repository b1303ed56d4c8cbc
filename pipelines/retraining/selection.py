"""Chooses which of a run's candidates to publish."""

import dataclasses
import datetime
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ffm_model.config.retraining import GateConfig
from ffm_model.config.version import DayStatistics
from pipelines.retraining.data_checks import estimate_robust_std
from pipelines.retraining.gate import Reference, check_candidate, compare_losses
from pipelines.retraining.plan import COLD, PREVIOUS_CONFIG, WARM, Plan
from pipelines.retraining.scores import Z_SCORE, ScoredSample
from pipelines.retraining.waivers import CheckFailure, Waivers

DESCRIPTIONS = {
    COLD: "a cold start",
    WARM: "a warm start",
    PREVIOUS_CONFIG: "the previous schema and settings",
}

# A change that may lose information gets little allowance for sampling error, since waiting for
# another run costs nothing.
_MAX_CONFIG_CHANGE_ALLOWANCE = 0.005
# The gate rows follow a warm start's newest training rows, which flatters it, and its errors
# accumulate. It therefore displaces a cold start only by this many standard errors.
_WARM_START_Z_SCORE = 2


class Selection(NamedTuple):
    """The gate's decision.

    Attributes:
        winner: The name of the candidate to publish, or None if none passes.
        rejected: The name of the preferred candidate, if it did not pass.
        failures: That candidate's failures.
    """

    winner: str | None
    rejected: str | None
    failures: list[CheckFailure]


class GateOutcome(NamedTuple):
    """The gate scores of each candidate by name and of any champion, and the `Selection`."""

    scores: Mapping[str, ScoredSample]
    champion_scores: ScoredSample | None
    winner: str | None
    rejected: str | None
    failures: list[CheckFailure]

    @property
    def metrics(self) -> dict[str, dict[str, Any]]:
        """Every model's metrics on the gate rows."""
        metrics = {name: scores.metrics for name, scores in self.scores.items()}
        if self.champion_scores:
            metrics["champion"] = self.champion_scores.metrics
        return metrics


@dataclasses.dataclass(frozen=True)
class Selector:
    """Applies the gate to each candidate in order of preference, until one passes.

    Attributes:
        champion: The champion, unless it was trained on the gate rows.
        prefers_challenger: Whether the challenger comes first even if the baseline has a
            significantly lower loss, as for a config change or a rebuild that is due.
        max_allowance: The bound on the allowance for sampling error between those two.
    """

    gate: GateConfig
    waivers: Waivers
    champion: Reference | None = None
    prefers_challenger: bool = False
    max_allowance: float = math.inf

    def select(self, candidates: Mapping[str, ScoredSample], mean_label: float) -> Selection:
        """Selects among the scores of the challenger and then any baseline, by name.

        `mean_label` is the training rows' mean, which the constant model predicts.
        """
        names = list(candidates)
        if not self.prefers_challenger and _is_warm_start_better(candidates):
            names.reverse()
        rejected = None
        rejected_failures: list[CheckFailure] = []
        for index, name in enumerate(names):
            scores = candidates[name]
            references = [
                Reference(
                    f"{DESCRIPTIONS[other]} on the same rows",
                    candidates[other],
                    z_score=_WARM_START_Z_SCORE if other == WARM else Z_SCORE,
                    max_allowance=self.max_allowance,
                )
                for other in names[index + 1 :]
            ]
            if self.champion:
                references.append(self.champion)
            references.append(Reference("the base rate", scores.replace_with_constant(mean_label)))
            failures = check_candidate(scores, references, self.gate)
            remaining = [failure for failure in failures if not self.waivers.covers(failure)]
            if not remaining:
                self.waivers.apply(failures)
                return Selection(name, rejected, rejected_failures)
            if not rejected:
                rejected = name
                rejected_failures = remaining
        return Selection(None, rejected, rejected_failures)


def _is_warm_start_better(candidates: Mapping[str, ScoredSample]) -> bool:
    if COLD not in candidates or WARM not in candidates:
        return False
    warm_loss, cold_loss, standard_error = compare_losses(candidates[WARM], candidates[COLD])
    return warm_loss < cold_loss - _WARM_START_Z_SCORE * standard_error


def make_selector(
    plan: Plan,
    waivers: Waivers,
    champion_scores: ScoredSample | None,
    history: Mapping[datetime.date, DayStatistics],
) -> Selector:
    """Returns the selector for a plan."""
    champion = None
    if champion_scores:
        # One user or one event can fill the gate rows, which only the spread between days shows.
        gains = [day.gain for day in history.values() if day.gain is not None]
        min_allowance = Z_SCORE * estimate_robust_std(gains)
        champion = Reference("the champion", champion_scores, min_allowance=min_allowance)
    max_allowance = math.inf
    if plan.config_change and not plan.only_adds_fields:
        max_allowance = _MAX_CONFIG_CHANGE_ALLOWANCE
    return Selector(plan.config.gate, waivers, champion, bool(plan.rebuild_reason), max_allowance)
