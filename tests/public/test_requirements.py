import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.public import surface

PROJECT = tomllib.loads((surface.ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("line", PROJECT["optional-dependencies"]["llm"])
def test_the_oldest_python_that_is_promised_can_install_the_llm_extra(line):
    oldest = PROJECT["requires-python"].removeprefix(">=")
    needed = metadata.metadata(Requirement(line).name).get("Requires-Python", "")
    assert oldest in SpecifierSet(needed)
