"""The base class of configuration types, which are frozen, validated once and read from YAML."""

import dataclasses
import difflib
import hashlib
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic
import pydantic_core
import yaml
from pydantic_core import core_schema

from ffm_model.config.errors import FfmError

PathLike = str | os.PathLike[str]

_YAML_NULLS = ("", "~", "null", "Null", "NULL")
# The validation context of what a user wrote, as opposed to a stored document.
_USER_INPUT = "user input"


class Config(pydantic.BaseModel):
    """A frozen set of settings that rejects unknown names."""

    model_config = pydantic.ConfigDict(
        frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )
    # The setting that a scalar in place of the mapping sets, such as a column's name.
    shorthand: ClassVar[str | None] = None
    # The settings that are tuned automatically unless they are set, even to their default value.
    automatic: ClassVar[tuple[str, ...]] = ()
    # The fields that ffm computes. Stored documents have them, but a user cannot set them.
    internal: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_names(cls, raw_value: Any, info: pydantic.ValidationInfo) -> Any:
        if cls.shorthand and isinstance(raw_value, str | float | int):
            raw_value = {cls.shorthand: raw_value}
        if not isinstance(raw_value, Mapping):
            return raw_value
        known_names = [field.alias or name for name, field in cls.model_fields.items()]
        if info.context == _USER_INPUT:
            known_names = [name for name in known_names if name not in cls.internal]
        for name in raw_value:
            if name not in known_names:
                raise ValueError(
                    f"{name!r} is not a setting here.{format_suggestion(str(name), known_names)} "
                    f"The settings are {', '.join(known_names)}."
                )
        # Null selects the default.
        return {name: value for name, value in raw_value.items() if value is not None}

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> Any:
        """Allows the shorthand, and forbids unknown and internal names."""
        json_schema = handler(schema)
        definition = handler.resolve_ref_schema(json_schema)
        definition["additionalProperties"] = False
        if "properties" not in definition:  # An earlier call has added the shorthand.
            return json_schema
        for name in cls.internal:
            definition["properties"].pop(name, None)
        if cls.shorthand:
            forms = [definition["properties"][cls.shorthand], dict(definition)]
            definition.clear()
            definition["anyOf"] = forms
        return json_schema

    def get_ignored_settings(self) -> dict[str, str]:
        """Maps each setting that has no effect, given the other settings, to the reason."""
        return {}

    def _describe_ignored_settings(self) -> Iterator[str]:
        """Yields a message for each setting, at any depth, that is changed but has no effect."""
        reasons = self.get_ignored_settings()
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if name in reasons and value != field.default:
                yield f"{name}: it would be ignored, since {reasons[name]}. Remove it."
            children = {name: value}
            if isinstance(value, dict):
                children = {f"{name}.{key}": child for key, child in value.items()}
            for path, child in children.items():
                if isinstance(child, Config):
                    for message in child._describe_ignored_settings():
                        yield f"{path}.{message}"

    @classmethod
    def from_user_input(cls, raw_value: Any, origin: str) -> Self:
        """Validates a user's input, or raises an error that names `origin` and each bad setting.

        Unlike `model_validate`, which opens stored documents, it also rejects internal fields and
        settings that would be ignored.
        """
        try:
            config = cls.model_validate(raw_value, context=_USER_INPUT)
            messages = list(config._describe_ignored_settings())
        except pydantic.ValidationError as error:
            messages = list(map(_describe_validation_error, error.errors()))
        if messages:
            raise FfmError("\n  ".join([f"Please correct {origin}:", *messages]))
        return config

    @classmethod
    def load(cls, source: "PathLike | Mapping[str, Any] | Self") -> Self:
        """Reads a YAML file, or validates a mapping with the same contents."""
        if not isinstance(source, str | os.PathLike):
            return cls.from_user_input(source, f"the {cls.__name__.lower()}")
        try:
            return cls.from_yaml(Path(source).read_bytes(), str(source))
        except OSError as error:
            raise FfmError(f"Cannot read {source}: {error.strerror}. Check the path.") from None

    @classmethod
    def from_yaml(cls, text: bytes, origin: str) -> Self:
        """Parses and validates the contents of a YAML file."""
        try:
            return cls.from_user_input(yaml.load(text, _TextLoader), origin)
        except yaml.YAMLError as error:
            raise FfmError(f"{origin} is not valid YAML: {error}") from None

    def get_explicit_values(self) -> dict[str, Any]:
        """Returns the settings that were set. Unlike `model_dump`, it keeps nested objects."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def __str__(self) -> str:
        """Returns the settings that differ from their defaults, as YAML that `load` accepts."""
        text = yaml.safe_dump(_to_user_input(self), sort_keys=False, allow_unicode=True)
        return text.removesuffix("\n")

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """Makes IPython display the YAML."""
        printer.text(str(self))


def _to_user_input(value: Any) -> Any:
    """Returns plain values in their shortest form, without defaults or internal fields."""
    if isinstance(value, Mapping):
        return {key: _to_user_input(child) for key, child in value.items()}
    if not isinstance(value, Config):
        return pydantic_core.to_jsonable_python(value)
    fields = type(value).model_fields
    settings = {
        fields[name].alias or name: _to_user_input(getattr(value, name))
        for name in _dump_significant_values(value)
        if name not in value.internal
    }
    if list(settings) in ([value.shorthand], ["type"]):
        return next(iter(settings.values()))
    return settings


@dataclasses.dataclass(frozen=True, eq=False)
class OneOf:
    """Annotates a name that must be in `choices`, a registry that may grow after import."""

    choices: Collection[str]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return core_schema.no_info_after_validator_function(self._check_name, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | {"enum": list(self.choices)}

    def _check_name(self, name: str) -> str:
        if name not in self.choices:
            raise ValueError(f"{name!r} is unknown. Make it one of {', '.join(self.choices)}.")
        return name


def fingerprint(*values: Any) -> str:
    """Hashes plain values and models. A setting that a later release adds does not change it."""
    return hashlib.sha256(repr(list(map(_dump_significant_values, values))).encode()).hexdigest()


def _dump_significant_values(value: Any) -> Any:
    """Returns a model's non-default values, and the `automatic` settings that are set."""
    if not isinstance(value, pydantic.BaseModel):
        return value
    dump = value.model_dump(exclude_defaults=True)
    if isinstance(value, Config):
        dump |= value.model_dump(include=set(value.automatic), exclude_unset=True)
    return dump


def format_suggestion(name: str, choices: list[str]) -> str:
    """Returns ` Did you mean ...?` with the choice closest to `name`, or '' if none is close."""
    matches = difflib.get_close_matches(name, choices, n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


class _TextLoader(yaml.BaseLoader):
    """Loads scalars as strings, since YAML would convert a column named `no` or `007`.

    The exception is an unquoted null that is not a key. Duplicate keys are rejected.
    """

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in _YAML_NULLS else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} appears twice; keep one", problem_mark=key.start_mark
                )
            seen_keys.add(str(key.value))
            key.style = "'"  # As if quoted, so that a key is never null.
        return super().construct_mapping(node, deep)


def _describe_validation_error(error: Mapping[str, Any]) -> str:
    path = ".".join(map(str, error["loc"])) or "top level"
    if error["type"] == "value_error":
        return f"{path}: {error['ctx']['error']}"
    if error["input"] is None and error["type"] == "string_type":
        return f"{path}: null is not text. If it is a name or a value, put it in quotes."
    if error["type"] == "missing":
        return f"{path}: this setting is required. Add it."
    if error["type"] == "model_type":
        return f"{path}: expected lines of the form `name: value`, not {error['input']!r:.60}."
    return f"{path}: {error['msg']} (got {error['input']!r:.60})."
