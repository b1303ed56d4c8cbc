import json

import pytest

from ffm_model.config.errors import FfmError
from ffm_model.config.extras import import_optional


def test_installed_module_is_returned():
    assert import_optional("json", "example", "Parsing") is json


def test_missing_module_gives_the_install_command():
    with pytest.raises(FfmError, match=r"Parsing needs the module absent_module.*\[example\]"):
        import_optional("absent_module", "example", "Parsing")
