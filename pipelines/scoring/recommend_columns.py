"""Assigns the columns of `recommend`'s inputs to the contexts, the items and their keys."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from ffm_model.config.base import format_suggestion
from ffm_model.config.errors import FfmError
from ffm_model.config.manifest import ModelInfo
from ffm_model.config.sections import normalize_name
from pipelines.readers.sources.base import InputFile
from pipelines.readers.sources.catalog import list_column_names
from pipelines.scoring.exclusions import ExclusionKey, find_list_separators
from pipelines.scoring.identity import IdentityChooser
from pipelines.scoring.sampling import TokenSample, read_sample


class SideColumns(NamedTuple):
    """Some columns of the contexts, and some of the items."""

    contexts: list[str]
    items: list[str]


@dataclasses.dataclass
class InputColumns:
    """The columns of the contexts and of the catalog, for the model that `info` describes.

    Attributes:
        item_key: Columns that belong to the items even if the context files have them too.
    """

    info: ModelInfo
    context_files: list[InputFile]
    catalog_files: list[InputFile]
    item_key: Sequence[str] = ()

    @functools.cached_property
    def catalog(self) -> list[str]:
        """The catalog's columns, except for the model's context columns."""
        schema = self.info.data_schema
        names = list_column_names(
            self.catalog_files, schema.input, sorted(schema.candidate_columns)
        )
        context_columns = set(map(normalize_name, self._model_context_columns))
        return [name for name in names if normalize_name(name) not in context_columns]

    @functools.cached_property
    def sides(self) -> SideColumns:
        """All the columns. One that both have is the contexts', unless it is a candidate's."""
        schema = self.info.data_schema
        candidates = set(map(normalize_name, [*schema.candidate_columns, *self.item_key]))
        names = list_column_names(self.context_files, schema.input, self._model_context_columns)
        contexts = [name for name in names if normalize_name(name) not in candidates]
        context_names = set(map(normalize_name, contexts))
        return SideColumns(
            contexts, [name for name in self.catalog if normalize_name(name) not in context_names]
        )

    def split_by_side(self, names: Sequence[str], option: str) -> SideColumns:
        """Assigns the `names` that an `option` gives to the contexts or to the items."""
        all_names = [*self.sides.contexts, *self.sides.items]
        known_names = set(map(normalize_name, all_names))
        for name in names:
            if normalize_name(name) not in known_names:
                hint = format_suggestion(name, all_names)
                raise FfmError(f"{option} names {name!r}, which no context or item has.{hint}")
        context_names = set(map(normalize_name, self.sides.contexts))
        return SideColumns(
            [name for name in names if normalize_name(name) in context_names],
            [name for name in names if normalize_name(name) not in context_names],
        )

    def choose_catalog_key(self) -> list[str]:
        """Returns the columns that identify an item within the catalog."""
        return IdentityChooser(self.info).choose_catalog_key(self._catalog_sample)

    def choose_positive_key(self) -> list[str]:
        """Returns the columns that identify an item, if the context files are positives."""
        names = list_column_names(self.context_files, self.info.data_schema.input, self.catalog)
        present_names = set(map(normalize_name, names))
        shared_names = [name for name in self.catalog if normalize_name(name) in present_names]
        key = IdentityChooser(self.info).choose_item_key(
            {name: self._catalog_sample[name] for name in shared_names},
            read_sample(self.context_files, shared_names, self.info),
        )
        if not key:
            raise FfmError(
                f"The input has the columns {names}, and none of them identifies an item of the "
                f"catalog, whose columns are {self.catalog}. Give the id column the same name in "
                "both files, or name it with --key."
            )
        return key

    def choose_exclusion_key(self, files: list[InputFile], key: SideColumns) -> ExclusionKey | None:
        """Completes `key` for a side on which it is empty. Returns None if `files` have no rows."""
        spellings = {
            normalize_name(name): name for name in [*self.sides.contexts, *self.sides.items]
        }
        names = list_column_names(files, self.info.data_schema.input, list(spellings.values()))
        names = [spellings.get(normalize_name(name), name) for name in names]
        exclusions = read_sample(files, names, self.info)
        if not any(len(tokens) for tokens in exclusions.values()):
            return None
        shared = SideColumns(*([name for name in side if name in names] for side in self.sides))
        if len(names) == 2:  # The two columns can only be the context and the item.
            key = SideColumns(key.contexts or shared.contexts, key.items or shared.items)
        chooser = IdentityChooser(self.info)
        context_key = key.contexts or chooser.choose_context_key(
            read_sample(self.context_files, shared.contexts, self.info), exclusions
        )
        items = {name: self._catalog_sample[name] for name in shared.items}
        item_key = key.items or chooser.choose_item_key(items, exclusions)
        for side, chosen, available in [
            ("a context", context_key, self.sides.contexts),
            ("an item", item_key, self.sides.items),
        ]:
            if not chosen:
                raise FfmError(
                    f"The exclusions have the columns {names}, and none of them identifies {side}, "
                    f"whose columns are {available}. Give the id column the same name in both "
                    "files, or name the identity columns with --key."
                )
        item_ids = self._catalog_sample[spellings[normalize_name(item_key[0])]]
        return ExclusionKey(context_key, item_key, find_list_separators(item_ids))

    @functools.cached_property
    def _catalog_sample(self) -> TokenSample:
        return read_sample(self.catalog_files, self.catalog, self.info)

    @property
    def _model_context_columns(self) -> list[str]:
        schema = self.info.data_schema
        return [name for name in schema.input_names if name not in schema.candidate_columns]
