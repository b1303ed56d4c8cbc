import pytest

from ffm_model.config.errors import FfmError
from ffm_model.config.settings import Settings


def test_saved_settings_are_dropped_if_the_new_model_ignores_them():
    saved = {"k": 32, "prune": 0.01, "epochs": 7}
    assert Settings.from_overrides(saved, {"model": "linear"}) == Settings(model="linear", epochs=7)
    with pytest.raises(FfmError, match="k: it would be ignored"):
        Settings.from_overrides(saved, {"model": "linear", "k": 4})


def test_the_error_for_an_invalid_setting_shows_its_value():
    with pytest.raises(FfmError, match=r"learning_rate: .* \(got -1\)"):
        Settings.load({"learning_rate": -1})
