import shlex

import pytest

from mslite_train.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs a line in an empty folder, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def call(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return call
