import pytest

from jspec import cli


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(cli, "_prepare_libraries", lambda: None)

    def run(*arguments):
        try:
            status = cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
