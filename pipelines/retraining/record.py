"""Assembles the record of a new version."""

import datetime
from collections.abc import Mapping

from ffm_model.config.version import DayStatistics, Version, WarmStartGap, get_loss
from pipelines.retraining.candidates import CandidateSpec
from pipelines.retraining.field_statistics import Snapshot
from pipelines.retraining.gate import compare_losses
from pipelines.retraining.plan import COLD, PREVIOUS_CONFIG, WARM, Plan
from pipelines.retraining.reader import StagedWindow
from pipelines.retraining.selection import GateOutcome


def build_record(
    window: StagedWindow,
    winner: CandidateSpec,
    outcome: GateOutcome,
    history: Mapping[datetime.date, DayStatistics],
    snapshot: Snapshot,
    waived: list[str],
) -> Version:
    """Returns the record with which the gate's winner is published."""
    plan = window.plan
    date = plan.window.newest_date
    parent = plan.champion.record if plan.champion else None
    is_warm = winner.name == WARM
    scores = outcome.scores[winner.name]
    other_metrics = [other.metrics for name, other in outcome.scores.items() if name != winner.name]
    champion_scores = outcome.champion_scores

    history = dict(history)
    parent_next_day_loss = None
    if champion_scores and (day := history.get(date)) and day.metrics:
        parent_next_day_loss = get_loss(day.metrics)
        history[date] = day.model_copy(update={"gain": 1 - scores.loss / champion_scores.loss})

    return Version(
        version=parent.version + 1 if parent else 1,
        parent=parent.version if parent else None,
        start="warm" if is_warm else "cold",
        reason=_explain_winner(plan, outcome),
        published=datetime.datetime.now(datetime.UTC),
        date=date,
        rebuilt=parent.rebuilt if parent and is_warm else date,
        days={day: window.describe_partition(day, waived) for day in plan.window.days},
        latest_date=date,
        latest_inputs=plan.compute_fingerprint(winner.schema, winner.settings),
        settings=winner.settings,
        explicit_settings=sorted(winner.settings.without_machine_settings().model_fields_set),
        metrics=scores.metrics,
        served_metrics=champion_scores.metrics if champion_scores else None,
        rival_metrics=other_metrics[0] if other_metrics else None,
        parent_next_day_loss=parent_next_day_loss,
        warm_start_gap=_measure_warm_start_gap(plan, outcome),
        owed_rebuild=plan.rebuild_reason if is_warm else None,
        waived=waived,
        history=history,
        profile=snapshot.profile,
        quantiles=snapshot.quantiles,
    )


def _explain_winner(plan: Plan, outcome: GateOutcome) -> str:
    if outcome.winner == plan.candidate_names[0]:
        return plan.reason
    if outcome.rejected == COLD:
        cause = outcome.failures[0].reason
    elif COLD in outcome.scores:
        return "the warm start has a lower loss than a cold start"
    else:
        cause = "it could not be trained"
    if outcome.winner == PREVIOUS_CONFIG:
        return f"{plan.config_change}, and the change was refused: {cause}"
    return f"the rebuild was refused: {cause}"


def _measure_warm_start_gap(plan: Plan, outcome: GateOutcome) -> WarmStartGap | None:
    """Returns this run's measurement or, if it has none, the champion's."""
    if COLD not in outcome.scores or WARM not in outcome.scores:
        return plan.champion.record.warm_start_gap if plan.champion else None
    warm_loss, cold_loss, error = compare_losses(outcome.scores[WARM], outcome.scores[COLD])
    return WarmStartGap(
        date=plan.window.newest_date,
        age_days=plan.age_days,
        gap=warm_loss / cold_loss - 1,
        standard_error=error / cold_loss,
    )
