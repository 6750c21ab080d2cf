import gc
import json
from typing import NamedTuple

import pytest

from tiletwin._cli import main


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of PyTorch and Numba again


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports frozen objects as leaks


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return Outcome(ending.value.code, *capsys.readouterr())

    return run
