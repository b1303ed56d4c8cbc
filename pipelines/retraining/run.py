"""One retraining run: read, validate, train, select and publish."""

import concurrent.futures
import logging
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ffm_model.config import manifest as layout
from ffm_model.config.errors import (
    BadDay,
    CandidateRefused,
    DivergenceError,
    InsufficientMemoryError,
)
from ffm_model.config.version import Version
from ffm_model.decoding.block import Block
from ffm_model.inference.predictor import Predictor
from ffm_model.storage import files, runs
from pipelines.retraining.builder import Candidate, CandidateBuilder, get_directory_name
from pipelines.retraining.candidates import specify_candidates
from pipelines.retraining.columns import convert_block
from pipelines.retraining.delays import describe_missing_conversions
from pipelines.retraining.export_check import (
    add_onnx_export,
    find_export_mismatch,
    find_signature_mismatch,
)
from pipelines.retraining.field_statistics import FieldDistributions, FieldMeasurement, Snapshot
from pipelines.retraining.plan import COLD, PREVIOUS_CONFIG, Plan
from pipelines.retraining.reader import StagedWindow, read_window
from pipelines.retraining.record import build_record
from pipelines.retraining.report import render_rejection_report
from pipelines.retraining.sampling import Samples, collect_samples
from pipelines.retraining.scores import encode_logged_values
from pipelines.retraining.selection import DESCRIPTIONS, GateOutcome, make_selector
from pipelines.retraining.store import CHECKPOINT_FILE, Store
from pipelines.retraining.validator import DataValidator, DayResult
from pipelines.retraining.waivers import DATA_ADVICE, Waivers
from pipelines.retraining.warm_start import save_state
from pipelines.runtime.jobs import JobLauncher
from pipelines.runtime.runner import Runner

_log = logging.getLogger(__name__)


def execute_plan(plan: Plan, store: Store, runner: Runner, waivers: Waivers) -> Version:
    """Publishes a version and returns its record, or raises BadDay or CandidateRefused."""
    # Only the candidates' records and checkpoints are of use from an interrupted run.
    runs.clear_staging_directory(
        store.work_directory, list(map(get_directory_name, plan.candidate_names))
    )
    with JobLauncher.open(store.work_directory, runner) as jobs:
        return _Run(plan, store, jobs, waivers).execute()


class _Run:
    def __init__(self, plan: Plan, store: Store, jobs: JobLauncher, waivers: Waivers) -> None:
        self._plan = plan
        self._store = store
        self._jobs = jobs
        self._waivers = waivers
        self._date = plan.window.newest_date
        self._rejected_directory = files.join(store.work_directory, layout.REJECTED_DIR)
        self._measurements: Mapping[str, FieldMeasurement] = {}

    def execute(self) -> Version:
        plan = self._plan
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            champion_future = executor.submit(self._load_champion)
            window = self._read_window()
            samples = self._collect_samples(window)
        champion = champion_future.result()

        validator = DataValidator(plan, window, self._store.quarantine, self._waivers)
        if champion:
            self._require_valid_days(validator.validate_with_champion(champion, samples.days))
        else:
            self._require_valid_days(validator.validate_labels(samples.days))
        if not samples.gate and window.correction:
            raise BadDay(describe_missing_conversions(self._date, window.correction))
        if not samples.gate:
            raise BadDay(f"The day {self._date} has too few rows to hold any out. {DATA_ADVICE}")

        builder = CandidateBuilder(self._jobs, window, samples, self._store.work_directory)
        champion_scores = builder.measure_gate(champion) if champion and plan.is_new_day else None
        del champion, champion_future  # Training needs the memory.
        candidates = self._train_candidates(builder, window)
        if not plan.can_score_champion:
            challenger = next(iter(candidates.values()))
            challenger.export()
            results = validator.validate_fields(Predictor(challenger.model_directory), samples.days)
            del challenger
            self._require_valid_days(results)

        scores = {name: candidate.scores for name, candidate in candidates.items()}
        mean_label = next(iter(candidates.values())).mean_label
        selector = make_selector(plan, self._waivers, champion_scores, validator.history)
        outcome = GateOutcome(scores, champion_scores, *selector.select(scores, mean_label))
        rejection = self._reject_candidate(outcome, candidates)
        if not outcome.winner and champion_scores and not plan.config_change:
            validator.quarantine_newest_day(outcome.failures)  # Only the data has changed.
        if not outcome.winner or (rejection and not self._is_baseline_new(candidates)):
            raise CandidateRefused(rejection)

        winner = candidates.pop(outcome.winner)
        candidates.clear()
        winner.train_on_holdout()
        winner.export()
        snapshot = self._verify_export(winner, builder, samples.days.get(self._date, samples.gate))
        record = build_record(
            window, winner.spec, outcome, validator.history, snapshot, self._waivers.used
        )
        self._publish(winner, record)
        if rejection:
            error = CandidateRefused(
                f"{rejection}\nPublished version {record.version} instead, which has the previous "
                "schema and settings and was trained on the new data."
            )
            error.published = record
            raise error
        return record

    def _load_champion(self) -> Predictor | None:
        champion = self._plan.champion
        if not champion or not self._plan.can_score_champion:
            return None
        return Predictor(self._store.get_model_directory(champion.record.version))

    def _read_window(self) -> StagedWindow:
        try:
            return read_window(self._jobs, self._plan, self._rejected_directory)
        except BadDay as error:
            if not files.list_directory(self._rejected_directory):
                raise
            raise BadDay(self._save_rejection(str(error), [self._rejected_directory])) from None

    def _collect_samples(self, window: StagedWindow) -> Samples:
        plan = self._plan
        newest_day = window.select(self._date)
        divided_row_count = sum(part.rows for part in newest_day.parts if part.is_divided)
        divided_fraction = divided_row_count / newest_day.statistics.get_row_counts().used
        day_size = newest_day.statistics.totals.impressions * divided_fraction
        fraction = plan.choose_holdout_fraction(max(1, day_size))
        if plan.can_score_champion:
            days = {date: window.select(date, only_new=True) for date in plan.new_files}
        else:
            days = {date: window.select(date) for date in plan.window.days}
        return collect_samples(self._jobs, plan.schema, window.select_divided(), fraction, days)

    def _require_valid_days(self, results: Sequence[DayResult]) -> None:
        """Raises BadDay, naming every failure of every day."""
        failed = [result for result in results if result.failures]
        if not failed:
            if results:
                self._measurements = results[-1].measurements
            return
        lines = []
        for result in failed:
            lines.append(f"Data validation failed for {result.date}:")
            lines += [f"  {failure.check}: {failure.reason}" for failure in result.failures]
        advice = self._waivers.format_advice(f for result in failed for f in result.failures)
        lines.append(f"{DATA_ADVICE} {advice}")
        self._measurements = failed[0].measurements
        metrics = {"champion": failed[0].metrics} if failed[0].metrics else {}
        raise BadDay(self._save_rejection("\n".join(lines), [], metrics))

    def _train_candidates(
        self, builder: CandidateBuilder, window: StagedWindow
    ) -> dict[str, Candidate]:
        """Returns at least one candidate. Skips one that diverges or does not fit in memory."""
        specs = specify_candidates(self._plan, window, self._store, self._jobs.scratch)
        builder.write_records(specs)
        candidates = {}
        memory_error = None
        for spec in specs:
            _log.info("Training %s.", DESCRIPTIONS[spec.name])
            try:
                candidates[spec.name] = builder.train(spec)
            except DivergenceError:
                _log.warning("Skipping %s: its training diverged.", DESCRIPTIONS[spec.name])
            except InsufficientMemoryError as error:
                if self._plan.config_change and spec.name == COLD:
                    raise  # The configuration needs a fix, which no baseline gives.
                _log.warning("Skipping %s: %s", DESCRIPTIONS[spec.name], error)
                memory_error = str(error)
        if candidates:
            return candidates
        if memory_error:
            raise InsufficientMemoryError(memory_error)
        raise CandidateRefused(self._describe_divergence())

    def _describe_divergence(self) -> str:
        return (
            f"The candidate for {self._date} was refused: its training diverged. Lower the setting "
            f"learning_rate (now {self._plan.settings.learning_rate:g})."
        )

    def _reject_candidate(
        self, outcome: GateOutcome, candidates: Mapping[str, Candidate]
    ) -> str | None:
        """If no candidate passed or a config change failed, saves a report and says why."""
        config_change = self._plan.config_change
        if outcome.winner and outcome.winner != PREVIOUS_CONFIG:
            return None
        if config_change and COLD not in candidates:
            return self._save_rejection(self._describe_divergence(), [], outcome.metrics)
        reasons = "; ".join(failure.reason for failure in outcome.failures)
        sentences = [f"The candidate for {self._date} was refused: {reasons}."]
        if config_change:
            sentences.append(f"Note that {config_change}; revert that if it was a mistake.")
        sentences.append(self._waivers.format_advice(outcome.failures))
        assert outcome.rejected
        candidates[outcome.rejected].export()
        paths = _list_inspection_paths(candidates[outcome.rejected])
        if not outcome.winner:
            paths.append(self._rejected_directory)
        return self._save_rejection(" ".join(sentences), paths, outcome.metrics)

    def _is_baseline_new(self, candidates: Mapping[str, Candidate]) -> bool:
        """Whether the previous config has new data, which is not so when a run is repeated."""
        assert self._plan.champion
        spec = candidates[PREVIOUS_CONFIG].spec
        inputs = self._plan.compute_fingerprint(spec.schema, spec.settings)
        return self._plan.has_data_changes and inputs != self._plan.champion.record.latest_inputs

    def _verify_export(
        self, candidate: Candidate, builder: CandidateBuilder, newest_day: Block
    ) -> Snapshot:
        """Checks the final export, and returns the newest day's snapshot in its feature ids."""
        predictor = Predictor(candidate.model_directory)
        block = convert_block(newest_day, self._plan.schema, predictor.schema)
        mismatch = None
        if builder.has_gate_records(candidate.spec):
            mismatch = find_export_mismatch(candidate, predictor, builder.score_gate(predictor))
        mismatch = mismatch or find_signature_mismatch(predictor, block)
        if self._plan.config.onnx:
            mismatch = mismatch or add_onnx_export(predictor)
        if mismatch:
            message = f"The candidate for {self._date} was refused: {mismatch}."
            raise CandidateRefused(self._save_rejection(message, _list_inspection_paths(candidate)))
        rows = encode_logged_values(predictor, block)
        return FieldDistributions.from_rows(predictor.model.features, block, rows).take_snapshot()

    def _publish(self, candidate: Candidate, record: Version) -> None:
        run_directory = files.make_directory(files.join(candidate.directory, "run"))
        result = candidate.result
        save_state(files.join(run_directory, CHECKPOINT_FILE), result.state, result.counts)
        names = (layout.REPORT_FILE, layout.METRICS_FILE)
        paths = [files.join(candidate.directory, name) for name in names]
        _move_into(run_directory, [*paths, self._rejected_directory])
        self._store.publish(candidate.model_directory, run_directory, record)
        _log.info(
            "Published version %d, a %s start: %s.", record.version, record.start, record.reason
        )
        if (gap := record.warm_start_gap) and gap.date == record.date:
            _log.info(
                "The warm start's loss is %+.2f%% ± %.2f%% against the cold start's.",
                100 * gap.gap,
                100 * gap.standard_error,
            )
        self._store.quarantine.release(record.days)
        self._store.prune(self._plan.config.keep_versions)

    def _save_rejection(
        self, message: str, paths: Sequence[str], metrics: Mapping[str, Any] | None = None
    ) -> str:
        """Keeps `paths` and a report for inspection. Returns the message with their location."""
        directory = self._store.create_rejection_directory(self._date)
        _move_into(directory, paths)
        report = render_rejection_report(message, metrics or {}, self._measurements)
        files.write(files.join(directory, layout.REPORT_FILE), report)
        return f"{message}\nSee {directory}."


def _list_inspection_paths(candidate: Candidate) -> list[str]:
    return [candidate.model_directory, files.join(candidate.directory, layout.METRICS_FILE)]


def _move_into(directory: str, paths: Iterable[str]) -> None:
    for path in filter(files.exists, paths):
        files.move(path, files.join(directory, posixpath.basename(path)))
