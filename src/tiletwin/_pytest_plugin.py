"""`pytest --tiletwin DEVICE`. pytest imports this module on every run, so it imports nothing until it is asked."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tiletwin._models.stand_in import Reporting


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("tiletwin").addoption
    add("--tiletwin", metavar="DEVICE", help="Run the tests with this emulated device for their card, such as n150.")
    add(
        "--tiletwin-override",
        metavar="SELECTOR:SETTINGS",
        action="append",
        help="Other settings, or cpu, for some ops.",
    )
    add("--tiletwin-save", metavar="SELECTOR", action="append", help="Save these ops' first inputs, for explain.")
    add("--tiletwin-save-to", metavar="FOLDER", default=".", help="Where --tiletwin-save writes.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may import the card's library, so this comes before them."""
    asked = early_config.known_args_namespace
    if asked.tiletwin is None:
        if asked.tiletwin_override or asked.tiletwin_save:
            raise pytest.UsageError("--tiletwin-override and --tiletwin-save need --tiletwin DEVICE.")
        return
    from tiletwin._errors import TiletwinError
    from tiletwin._models.stand_in import stand_in_for

    stack = ExitStack()
    early_config.add_cleanup(stack.close)
    folder = early_config.invocation_params.dir / asked.tiletwin_save_to
    options = {"overrides": asked.tiletwin_override, "save": asked.tiletwin_save or (), "save_to": folder}
    try:
        frontend = stand_in_for(asked.tiletwin)
        run = stack.enter_context(frontend.stand_in(asked.tiletwin, **options))
    except TiletwinError as error:
        raise pytest.UsageError(f"--tiletwin: {error}") from None
    for name in frontend.PYTEST_PLUGINS:
        early_config.pluginmanager.import_plugin(name)
    early_config.pluginmanager.register(_Summary(run))


class _Summary:
    def __init__(self, run: Reporting) -> None:
        self._run = run
        self._workers: list[tuple[str, dict[str, int]]] = []

    def _outcome(self) -> tuple[str, dict[str, int]]:
        report = self._run.report()
        return str(report), report.calls

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["tiletwin"] = self._outcome()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Under pytest-xdist the calls are made in its workers. One that crashed sends nothing."""
        if outcome := getattr(node, "workeroutput", {}).get("tiletwin"):
            self._workers.append(outcome)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        total: Counter[str] = Counter()
        for text, calls in self._workers or [self._outcome()]:
            terminalreporter.section("tiletwin")
            terminalreporter.line(text)
            total.update(calls)
        if self._workers:
            terminalreporter.line(f"\nin all workers: {total['exact']} exact, {total['approximate']} approximate")
