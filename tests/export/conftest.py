import pytest

from liger_models.commands.main import main


@pytest.fixture
def export(monkeypatch, capsys):
    """Runs the command, and returns what it printed. An error is raised."""
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")  # so that `main` leaves nothing behind
    monkeypatch.setenv("LIGER_MODELS_TRACEBACK", "1")

    def run(model, folder, *flags):
        capsys.readouterr()
        assert main(["export", "--model", str(model), "--output-dir", str(folder), *map(str, flags)]) == 0
        return capsys.readouterr().out

    return run
