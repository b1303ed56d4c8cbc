"""Simulates daily retraining under several policies, with faults and harmless schema changes.

A policy's *regret* is its next-day loss over the lower of the `cold` and `warm` policies', minus 1.
An injected run's *cost* is its next-day loss over that of the same day's sound run, minus 1.
"""

import logging
import re
import shutil
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import pipelines
from benchmarks.bench import BenchmarkOptions
from benchmarks.measure import MarkdownTable
from benchmarks.retraining.deployment import Deployment
from benchmarks.retraining.injections import FAULTS, HARMLESS_CHANGES, RunInput
from benchmarks.retraining.logs import GENERATORS, DailyLog, read_movielens

_MAX_HARMLESS_COST = 0.01
_STOP_ERRORS = (pipelines.BadDay, pipelines.CandidateRefused)


class _Outcome(NamedTuple):
    """One run.

    Attributes:
        result: The published version's `start`, or the error that stopped the run.
        metrics: The model's metrics on the next day. A stopped run is forced, to get a model, and
            has None if that fails too.
    """

    is_stopped: bool
    result: str
    metrics: dict[str, Any] | None

    @property
    def loss(self) -> float:
        """The next-day loss, which is infinite if there is no model."""
        if not self.metrics:
            return np.inf
        return self.metrics["mse" if "mse" in self.metrics else "log_loss"]


class _InjectedRun(NamedTuple):
    run_index: int
    name: str
    variant: int
    outcome: _Outcome
    cost: float


def retraining(bench: BenchmarkOptions) -> None:
    """Daily runs on generated logs or a MovieLens directory: regret, false stops and faults."""
    logging.getLogger("pipelines").setLevel(logging.ERROR)  # Warnings would split the tables.
    logging.getLogger("ffm_model").setLevel(logging.ERROR)
    size = {"rows_per_day": bench.rows_per_day} if bench.rows_per_day else {}
    for name in bench.workload_names or GENERATORS:
        if name in GENERATORS:
            log = GENERATORS[name](bench.run_count, bench.seed, **size)
        else:
            log = read_movielens(bench.run_count, Path(name))
        directory = bench.work_directory / f"retraining-{log.name}"
        shutil.rmtree(directory, ignore_errors=True)
        _simulate(log, directory, bench)


def _simulate(log: DailyLog, directory: Path, bench: BenchmarkOptions) -> None:
    """Runs every policy each day. Injections run on copies of the first policy's deployment."""
    deployments = [Deployment(log, directory / policy, policy) for policy in bench.policies]
    injections = FAULTS | HARMLESS_CHANGES
    rng = np.random.default_rng(bench.seed)
    schedule = [  # The first run has no served model to protect.
        (int(rng.integers(1, max(2, bench.run_count))), name, variant)
        for name in injections
        for variant in range(bench.repeats)
    ]
    outcomes: dict[str, list[_Outcome]] = {policy: [] for policy in bench.policies}
    injected_runs = []
    table = MarkdownTable(f"{log.name}: next-day loss")
    for run_index in range(bench.run_count):
        day = log.first_run_day + run_index
        rows = log.get_partition(day, day)
        for deployment in deployments:
            deployment.export_earlier_days(day)
        injected_outcomes = {
            (name, variant): _run(
                deployments[0].copy(directory / "injected"),
                day,
                injections[name](log, rows, variant),
            )
            for index, name, variant in schedule
            if index == run_index
        }
        for deployment in deployments:
            outcomes[deployment.policy].append(_run(deployment, day, RunInput(rows, log.schema)))
        sound_loss = outcomes[deployments[0].policy][-1].loss
        for (name, variant), outcome in injected_outcomes.items():
            cost = outcome.loss / sound_loss - 1
            injected_runs.append(_InjectedRun(run_index, name, variant, outcome, cost))
        cells = {name: f"{runs[-1].loss:.5g} {runs[-1].result}" for name, runs in outcomes.items()}
        table.add_row({"run": run_index} | cells)
    _report_policies(log.name, outcomes)
    if injected_runs:
        _report_injections(log.name, injected_runs)


def _run(deployment: Deployment, day: int, run_input: RunInput) -> _Outcome:
    next_rows = deployment.log.get_final_rows(day + 1)
    # A stopped run can publish its baseline, so the forced run starts from the state before it.
    before = deployment.copy(deployment.directory.with_name("before"))
    try:
        start = deployment.retrain(day, run_input)
        return _Outcome(False, start, deployment.evaluate(next_rows))
    except _STOP_ERRORS as error:
        result = "stopped: " + re.sub(r"[\s|]+", " ", str(error))[:200]
    try:
        before.copy(deployment.directory).retrain(day, run_input, force=True)
    except _STOP_ERRORS:
        return _Outcome(True, result, None)
    return _Outcome(True, result, deployment.evaluate(next_rows))


def _report_policies(log_name: str, outcomes: Mapping[str, Sequence[_Outcome]]) -> None:
    losses = {policy: np.array([run.loss for run in runs]) for policy, runs in outcomes.items()}
    table = MarkdownTable(f"{log_name}: policies")
    for policy, runs in outcomes.items():
        cells = {
            "policy": policy,
            "runs": len(runs),
            "stopped": sum(run.is_stopped for run in runs),
            "next-day loss": f"{losses[policy].mean():.5g}",
            "calibration": f"{_compute_calibration(runs):.3f}",
        }
        if {"cold", "warm"} <= losses.keys():
            regrets = losses[policy] / np.minimum(losses["cold"], losses["warm"]) - 1
            cells["mean regret"] = f"{regrets.mean():+.2%}"
            cells["max regret"] = f"{regrets.max():+.2%}"
        table.add_row(cells)


def _compute_calibration(runs: Sequence[_Outcome]) -> float:
    """Returns the mean prediction over the mean final label, on all the next days."""
    days = [run.metrics for run in runs if run.metrics]
    names = ("mean_probability", "positive_rate")
    if "mse" in days[0]:
        names = ("mean_prediction", "mean_label")
    predicted, observed = (statistics.mean(day[name] for day in days) for name in names)
    return predicted / observed


def _report_injections(log_name: str, runs: Sequence[_InjectedRun]) -> None:
    table = MarkdownTable(f"{log_name}: injected runs")
    for run in runs:
        table.add_row(
            {
                "run": run.run_index,
                "injection": f"{run.name} {run.variant + 1}",
                "cost": f"{run.cost:+.1%}",
                "result": run.outcome.result,
            }
        )
    changes = [run for run in runs if run.name in HARMLESS_CHANGES]
    faults = [run for run in runs if run.name in FAULTS]
    published_costs = [run.cost for run in faults if not run.outcome.is_stopped]
    MarkdownTable(f"{log_name}: totals").add_row(
        {
            "harmless changes": len(changes),
            "stopped": sum(run.outcome.is_stopped for run in changes),
            "faults": len(faults),
            "harmful": sum(run.cost > _MAX_HARMLESS_COST for run in faults),
            "harmful and published": sum(cost > _MAX_HARMLESS_COST for cost in published_costs),
            "worst published": f"{max(published_costs):+.1%}" if published_costs else "-",
        }
    )
