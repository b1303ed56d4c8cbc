"""Fills the tables' columns for `preprocess`, where each join has one snapshot."""

import apache_beam as beam
from apache_beam.pvalue import AsSingleton

from ffm_model.config.schema import Schema
from pipelines.preprocessing.stage import StagedDataset
from pipelines.preprocessing.tables.fill import FilledGroups, FillTables
from pipelines.preprocessing.tables.job import PartGroup, TableJob
from pipelines.preprocessing.tables.paths import match_join_files
from pipelines.preprocessing.tables.side_tables import UNDATED, SideTable
from pipelines.runtime.scratch import Scratch


class FillDataset(beam.PTransform):
    """Takes one StagedDataset, and yields it with its `tables` and their columns filled."""

    def __init__(self, scratch: Scratch, schema: Schema, decimal: str | None) -> None:
        super().__init__()
        side_tables = {
            table: SideTable.open(schema, table, {UNDATED: match_join_files(schema, table.name)})
            for table in schema.tables
            if not table.aggregation
        }
        decimal = schema.input.decimal or decimal
        self._job = TableJob(scratch, schema, schema.tables, side_tables, decimal)

    def expand(self, staging: beam.PCollection) -> beam.PCollection:
        groups = staging | "Group" >> beam.Map(lambda staged: [PartGroup(staged.parts)])
        filled = groups | FillTables(self._job)
        return filled | "Replace" >> beam.Map(_replace_parts, AsSingleton(staging))


def _replace_parts(filled: FilledGroups, staging: StagedDataset) -> StagedDataset:
    parts = [part for group in filled.groups for part in group.parts]
    return staging._replace(parts=parts, tables=filled.tables)
