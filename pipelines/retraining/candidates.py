"""Specifies the models that a run can train: their schema, settings, rows and initial state."""

from typing import NamedTuple

from ffm_model.config.manifest import MODEL_FEATURES_FILE
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.storage import files
from pipelines.preprocessing.parts import Part
from pipelines.preprocessing.stage import StagedDataset
from pipelines.readers.row_statistics import ImpressionTotals, RowStatistics
from pipelines.retraining.plan import COLD, PREVIOUS_CONFIG, WARM, Plan
from pipelines.retraining.reader import StagedWindow
from pipelines.retraining.store import Store
from pipelines.retraining.warm_start import Parent, load_holdout_rows
from pipelines.runtime.scratch import Scratch, save_batch


class CandidateSpec(NamedTuple):
    """What to train, and on which rows. Only a warm start has a `parent`."""

    name: str
    schema: Schema
    settings: Settings
    staging: StagedDataset
    parent: Parent | None = None


def specify_candidates(
    plan: Plan, window: StagedWindow, store: Store, scratch: Scratch
) -> list[CandidateSpec]:
    """Returns the spec of each of the plan's candidates, in the same order."""
    specs = []
    if COLD in plan.candidate_names:
        specs.append(CandidateSpec(COLD, plan.schema, plan.settings, window.select()))
    if PREVIOUS_CONFIG in plan.candidate_names:
        specs.append(_specify_previous_config(plan, window))
    if WARM in plan.candidate_names:
        specs.append(_specify_warm_start(plan, window, store, scratch))
    return [spec._replace(staging=spec.staging._replace(tables=window.tables)) for spec in specs]


def _specify_previous_config(plan: Plan, window: StagedWindow) -> CandidateSpec:
    """The champion's fields and settings, trained cold on the challenger's rows and labels."""
    assert plan.champion
    previous_schema = plan.previous_schema
    shared_names = ["label", "weight", "task", "power"]
    if plan.schema.label.event_time and not previous_schema.time:
        shared_names.append("time")
    schemas = (plan.schema, previous_schema)
    if any(schema.negative_rate != schema.rate_to_sample for schema in schemas):
        shared_names.append("negative_sampling")  # With `already`, it describes the files.
    schema = previous_schema.replace(**{name: getattr(plan.schema, name) for name in shared_names})
    # Settings that were not set are tuned again, as they are for the challenger.
    values = plan.champion_settings.without_machine_settings().model_dump(exclude_unset=True)
    values |= plan.settings.model_dump(include={"threads", "backend", "checkpoint_seconds"})
    return CandidateSpec(PREVIOUS_CONFIG, schema, Settings(**values), window.select())


def _specify_warm_start(
    plan: Plan, window: StagedWindow, store: Store, scratch: Scratch
) -> CandidateSpec:
    """The champion, continued on the rows that it was not trained on."""
    assert plan.champion
    record = plan.champion.record
    parts, statistics, _ = window.select_untrained()
    holdout_path = store.get_holdout_path(record.version)
    if files.exists(holdout_path) and record.date not in plan.retracted_dates:
        block = load_holdout_rows(holdout_path)
        batch = block.to_arrow()
        path = save_batch(scratch.get_path(), batch)
        first_ordinal = window.select().statistics.read
        parts.append(Part((path,), batch.nbytes, len(block), first_ordinal, is_sampled=True))
        statistics = RowStatistics.merge(
            [statistics, RowStatistics(len(block), totals=ImpressionTotals.from_block(block))]
        )
    parent = Parent(
        plan.champion.info,
        files.join(store.get_model_directory(record.version), MODEL_FEATURES_FILE),
        store.get_checkpoint_path(record.version),
    )
    return CandidateSpec(WARM, plan.schema, plan.settings, StagedDataset(parts, statistics), parent)
