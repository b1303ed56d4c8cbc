import pytest

from ffm_model.config.base import fingerprint
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings


@pytest.mark.parametrize("name", ["k", "smooth", "epochs"])
def test_a_fingerprint_counts_an_automatic_setting_that_is_set_to_its_default(name):
    explicit = Settings(**{name: Settings.model_fields[name].default})
    assert fingerprint(explicit.without_machine_settings()) != fingerprint(Settings())


def test_a_fingerprint_is_unchanged_by_a_setting_that_a_later_release_adds():
    class LaterSettings(Settings):
        new_setting: bool = False

    assert fingerprint(LaterSettings(k=4, seed=0)) == fingerprint(Settings(k=4))
    assert fingerprint(Settings(k=4)) != fingerprint(Settings())


def test_a_fingerprint_depends_on_the_types_settings_and_order_of_fields():
    variants = [
        {"a": "numeric", "b": "numeric"},
        {"a": "categorical", "b": "numeric"},
        {"a": {"type": "categorical", "min_count": 3}, "b": "numeric"},
        {"b": "numeric", "a": "numeric"},
    ]
    schemas = [Schema.load({"label": "y", "fields": fields}) for fields in variants]
    assert len(set(map(fingerprint, schemas))) == len(variants)
