import json
import os
from pathlib import Path

import pandas as pd
import pytest

from mepenal import datasets


@pytest.fixture(scope="session")
def data_file():
    """Find a file in the folder that MEPENAL_DATA names, or skip the test."""

    def find(name):
        folder = os.environ.get("MEPENAL_DATA")
        if not folder or not (Path(folder) / name).exists():
            pytest.skip(f"{name} is not in the folder that MEPENAL_DATA names")
        return Path(folder) / name

    return find


@pytest.fixture(scope="session")
def read_data(data_file):
    """Read an outside data set by its name, such as "card"."""
    return lambda name: pd.read_csv(data_file(f"{name}.csv"))


@pytest.fixture(scope="session")
def reference(data_file):
    """What R computes on those data sets."""
    return json.loads(data_file("reference.json").read_text(encoding="utf-8"))


@pytest.fixture
def diabetes():
    return datasets.load_diabetes()


@pytest.fixture
def framingham(data_file):
    data_file("framingham.rda")
    return datasets.load_framingham()
