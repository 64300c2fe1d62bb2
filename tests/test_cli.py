import subprocess
import sys

import nbformat
import pytest

from labkit.cli import main


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A notebook in the current folder that leaves the file ``ran`` there."""
    monkeypatch.chdir(tmp_path)
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("open('ran', 'w')")]), "lab.ipynb"
    )
    return tmp_path / "lab.ipynb"


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "labkit", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "labkit.cli" in imported
    assert not imported & {"torch", "matplotlib", "papermill", "nbformat", "IPython"}


def test_run_loads_no_grammar_for_addresses_and_leaves_it_importable(lab):
    program = (
        "import sys; from labkit.cli import main; main(['run', 'lab.ipynb']); "
        "print('jsonschema' in sys.modules, 'rfc3987_syntax' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("1 passed, 0 failed\nTrue False\n")


def test_a_passing_run_exits_with_zero_and_keeps_no_copy(lab, capsys):
    assert main(["run", "lab.ipynb"]) == 0
    assert capsys.readouterr().out.endswith("s  lab.ipynb\n\nnotebooks: 1 passed, 0 failed\n")
    assert sorted(path.name for path in lab.parent.iterdir()) == ["lab.ipynb", "ran"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--world-size", "0"], "world_size"),
        (["--world-size", "-2"], "world_size"),
        (["--world-size", "two"], "--world-size"),
        (["--device", "gpu"], "cuda"),
        (["--cell-timeout", "-1"], "whole number of seconds"),
        (["missing.ipynb"], "no notebook 'missing.ipynb'"),
        (["--junit", "lab.ipynb"], "is a notebook"),
        (["--junit", "."], "is a folder"),
        (["--output-dir", "lab.ipynb"], "it is a file"),
    ],
)
def test_wrong_usage_is_refused_before_anything_runs(lab, capsys, arguments, said):
    before = lab.read_bytes()
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["run", "lab.ipynb", *arguments]))
    assert stop.value.code == 2
    assert said in capsys.readouterr().err
    assert list(lab.parent.iterdir()) == [lab]
    assert lab.read_bytes() == before
