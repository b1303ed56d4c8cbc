"""The tasks and model families that a schema and settings can name.

Each is named by its import path, so that validating a name does not import TensorFlow.
"""

from typing import NamedTuple


class FamilyEntry(NamedTuple):
    """A family's import path, the FAMILY_SETTINGS that apply to it, and their defaults.

    For a feature in n rows, each row applies `l2 / (fields * n ** l2_power)` to its vectors.
    `trainer` is the import path of a `Trainer`. An ensemble extends a model of the family `base`.
    """

    path: str
    settings: tuple[str, ...] = ()
    default_l2: float = 0.02
    l2_power: float = 0.2
    default_k: int = 8
    trainer: str = "ffm_model.training.trainer:Trainer"
    base: str | None = None


_FM_SETTINGS = ("k", "l2", "half", "smooth")
FAMILY_SETTINGS = (*_FM_SETTINGS, "prune", "deep_l2")

_BLEND = FamilyEntry(
    "ffm_model.models.families.blend:Blend",
    (*_FM_SETTINGS, "deep_l2"),
    trainer="ffm_model.training.blending:BlendTrainer",
    base="ffm",
)
FAMILIES = {
    "ffm": FamilyEntry("ffm_model.models.families.factorization:Ffm", (*_FM_SETTINGS, "prune")),
    "fm": FamilyEntry("ffm_model.models.families.factorization:Fm", _FM_SETTINGS),
    "linear": FamilyEntry("ffm_model.models.families.factorization:Linear", ("smooth",)),
    "deepfm": FamilyEntry(
        "ffm_model.models.families.deep:DeepFm",
        ("k", "l2"),
        default_l2=200,
        l2_power=1,
        default_k=16,
    ),
    "boosted": FamilyEntry(
        "ffm_model.models.families.boosted:Boosted",
        _FM_SETTINGS,
        trainer="ffm_model.training.boosting.trainer:BoostedTrainer",
        base="ffm",
    ),
    "blend": _BLEND,
    "boosted_blend": _BLEND._replace(base="boosted"),
}


class TaskEntry(NamedTuple):
    """A task's import path, its task-specific schema settings, and its `loss_name`.

    A task that `ranks_catalog` has no label. Its rows are positives, and it ranks their items.
    """

    path: str
    settings: tuple[str, ...] = ()
    loss_name: str = "loss"
    ranks_catalog: bool = False


_BINARY_SETTINGS = (
    "label.positive", "label.impressions", "label.soft", "label.event_time", "negative_sampling"
)  # fmt: skip

TASKS = {
    "binary": TaskEntry("ffm_model.models.tasks.binary:Binary", _BINARY_SETTINGS, "log_loss"),
    "regression": TaskEntry("ffm_model.models.tasks.regression:Regression", (), "mse"),
    "tweedie": TaskEntry("ffm_model.models.tasks.tweedie:Tweedie", ("power",), "deviance"),
    "retrieval": TaskEntry(
        "ffm_model.models.tasks.retrieval:Retrieval", loss_name="ndcg_loss", ranks_catalog=True
    ),
}


def list_loss_names() -> list[str]:
    """Returns the name of each task's loss."""
    return [entry.loss_name for entry in TASKS.values()]
