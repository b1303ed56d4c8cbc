"""Training settings. The command line's options and their help come from here."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from ffm_model.config.base import Config, OneOf
from ffm_model.config.fields import Cross
from ffm_model.config.registry import FAMILIES, FAMILY_SETTINGS
from ffm_model.config.schema import Schema

DEFAULT_L2 = FAMILIES["ffm"].default_l2
# On small data, these are tuned on the validation rows unless they are set.
AUTO_TUNED_SETTINGS = ("k", "l2", "smooth", "deep_l2")


class Settings(Config):
    """How to train. A setting that is None is chosen from the size of the data."""

    model: Annotated[str, OneOf(FAMILIES)] = pydantic.Field("ffm", description="the model family")
    k: int = pydantic.Field(
        8, ge=1, le=1024, description="the latent dimension; on small data, tuning may select 32"
    )
    learning_rate: float = pydantic.Field(0.2, gt=0, description="AdaGrad's learning rate")
    l2: float | None = pydantic.Field(
        None,
        ge=0,
        description=f"L2 penalty on latent vectors (default: {DEFAULT_L2}; tuned on small data)",
    )
    deep_l2: float | None = pydantic.Field(None, ge=0, description="the l2 of a blend's DeepFM")
    linear_l2: float = pydantic.Field(1.0, ge=0, description="the L2 penalty on linear weights")
    smooth: bool = pydantic.Field(
        False, description="share weights between a numeric field's bins; tuned on small data"
    )
    epochs: int = pydantic.Field(
        50,
        ge=1,
        description="the maximum number of epochs; on small data, up to four times the default",
    )
    patience: int | None = pydantic.Field(
        None,
        ge=0,
        description="stop after this many epochs without improvement, or never if 0 "
        "(default: 1, or less once the loss clearly rises; 3 for small data)",
    )
    metric: Literal["logloss", "auc"] = pydantic.Field(
        "logloss", description="the validation metric that selects the best weights"
    )
    refit: bool = pydantic.Field(
        False, description="retrain on the training plus --valid rows, for the best number of steps"
    )
    prune: float = pydantic.Field(
        0, ge=0, le=1, description="drop field pairs while log loss rises by at most this fraction"
    )
    half: bool = pydantic.Field(False, description="export latent vectors as 16-bit floats")
    seed: int = pydantic.Field(
        0, ge=0, description="the seed of the initial weights and the shuffle"
    )
    backend: Literal["auto", "cpu", "xla"] = pydantic.Field(
        "auto", description="auto is xla if a GPU is visible, and otherwise the cpu kernel"
    )
    threads: int | None = pydantic.Field(
        None, ge=1, le=1024, description="CPU threads (default: every core, fewer for small data)"
    )
    batch_size: int | None = pydantic.Field(
        None, ge=1, description="rows in an xla step (default: from the number of rows)"
    )
    checkpoint_seconds: float = pydantic.Field(
        60, ge=0, description="the minimum time between checkpoints"
    )

    automatic = ("k", "smooth", "epochs")

    def without_machine_settings(self) -> "Settings":
        """Returns the settings that define the model, without the machine-specific ones."""
        machine_settings = {"threads", "backend", "checkpoint_seconds"}
        return Settings(**self.model_dump(exclude=machine_settings, exclude_unset=True))

    def get_base_settings(self) -> "Settings":
        """Returns the settings of the model that an ensemble is built on."""
        explicit_values = self.model_dump(exclude_unset=True, exclude={"deep_l2"})
        return Settings(**explicit_values | {"model": FAMILIES[self.model].base})

    def get_component_settings(self) -> dict[str, "Settings"]:
        """Returns the settings of each component of a blend. The tunable ones apply to its FFM."""
        shared_values = self.model_dump(
            exclude_unset=True, exclude={*FAMILY_SETTINGS, "learning_rate"}
        )
        deep_values = {"model": "deepfm", "k": FAMILIES["deepfm"].default_k, "l2": self.deep_l2}
        return {"ffm": self.get_base_settings(), "deep": Settings(**shared_values | deep_values)}

    def get_ignored_settings(self) -> dict[str, str]:
        names = [name for name in FAMILY_SETTINGS if name not in FAMILIES[self.model].settings]
        return dict.fromkeys(names, f"the model is {self.model}")

    @classmethod
    def from_overrides(cls, saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        """Validates `overrides` on top of those `saved` settings that apply to the final model."""
        model = overrides.get("model") or saved.get("model", "ffm")
        ignored_names = cls.load({"model": model}).get_ignored_settings()
        kept_values = {name: value for name, value in saved.items() if name not in ignored_names}
        return cls.load(kept_values | dict(overrides))


class TunedConfig(Settings):
    """What `ffm tune` saves: settings, and the crosses that it adds to the schema's `fields`."""

    fields: dict[str, Cross] = pydantic.Field(default_factory=dict)

    def get_setting_values(self) -> dict[str, Any]:
        """Returns the training settings that are set."""
        return self.model_dump(exclude_unset=True, exclude={"fields"})

    def add_fields(self, schema: Schema) -> Schema:
        """Returns `schema` with those of the crosses that it lacks."""
        crosses = {name: cross for name, cross in self.fields.items() if name not in schema.fields}
        values = schema.get_explicit_values() | {"fields": schema.fields | crosses}
        return Schema.from_user_input(values, "the tuned fields")
