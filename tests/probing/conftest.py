import runpy
import sys

import pytest


@pytest.fixture
def run_kit(cli, monkeypatch, capsys):
    """Runs the script of the kit in the folder `kit`."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["run.py", *arguments])
        runpy.run_path("kit/run.py")["main"]()
        capsys.readouterr()

    return run
