import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def designs():
    return SimpleNamespace(
        **runpy.run_path(str(Path(__file__).parents[1] / "studies/designs_labels.py"))
    )


@pytest.fixture
def wilms(read_data):
    data = read_data("survival/nwtco")
    return data.assign(checked=data["central"].where(data["subcohort"] == 1))


@pytest.fixture(scope="session")
def trial(data_file):
    """A second implementation's fits of Wilms' data, and the matrix of all its rows."""
    found = json.loads(data_file("survival/reference.json").read_text(encoding="utf-8"))
    return found["trial"] | found["nwtco"]
