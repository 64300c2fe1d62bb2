"""The install routes agree with each other, and ``make setup`` copes with what laptops have."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[1]
PYPI_NAMES = {
    "pytorch-cpu": "torch",
    "matplotlib-base": "matplotlib",
    "jupyter_client": "jupyter-client",
    "jupyter_core": "jupyter-core",
}

needs_make = pytest.mark.skipif(shutil.which("make") is None, reason="make is not installed")

# Stands in for Python and pip, since a real install takes minutes. Its first install is cut off.
FLAKY_PYTHON = """#!/bin/sh
case "$*" in
  "-m venv "*) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  "-m pip install "*) echo "$*" >> installs; [ "$(wc -l < installs)" -gt 1 ] ;;
esac
"""
OLD_PYTHON = '#!/bin/sh\n[ "$1" = -V ] && echo "Python 3.9.6"\n'


def environment(name):
    return yaml.safe_load((ROOT / name).read_text())


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def make_setup(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)

    def run(python):
        command, env = ["make", "setup", f"PYTHON={python}"], {"PATH": os.environ["PATH"]}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def test_binder_has_the_root_environment_but_for_labkit_itself():
    root = environment("environment.yml")
    root["dependencies"][-1]["pip"].remove("-e .")
    assert not (ROOT / "binder/environment.yml").is_symlink()
    assert environment("binder/environment.yml") == root


def test_conda_installs_every_dependency_with_the_same_bounds():
    *conda, pip = environment("binder/environment.yml")["dependencies"]
    specs = {re.sub(r"^[\w-]+", lambda name: PYPI_NAMES.get(name[0], name[0]), spec) for spec in conda}
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert (specs | set(pip["pip"])) - {"python=3.13", "pip"} == set(wanted)


def test_post_build_stops_when_the_install_fails(tmp_path):
    script(tmp_path / "python", '#!/bin/sh\n[ "$2" != pip ]\n')
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    assert subprocess.run([ROOT / "binder/postBuild"], cwd=tmp_path, env=env).returncode == 1


@needs_make
def test_an_old_or_missing_python_is_named(tmp_path, make_setup):
    old = make_setup(script(tmp_path / "old", OLD_PYTHON))
    assert old.returncode != 0
    assert "needs Python 3.11 or later" in old.stderr
    assert "is Python 3.9.6" in old.stderr
    assert "is not installed" in make_setup(tmp_path / "missing").stderr
    assert not (tmp_path / ".venv").exists()


@needs_make
def test_an_old_environment_is_named_and_kept(tmp_path, make_setup):
    python = script(tmp_path / ".venv/bin/python", OLD_PYTHON)
    assert ".venv has Python 3.9.6" in make_setup(script(tmp_path / "new", FLAKY_PYTHON)).stderr
    assert python.read_text() == OLD_PYTHON


@needs_make
def test_an_interrupted_install_is_retried_and_a_finished_one_is_not(tmp_path, make_setup):
    python = script(tmp_path / "python", FLAKY_PYTHON)
    assert [make_setup(python).returncode for _ in range(3)] == [2, 0, 0]
    installs = (tmp_path / "installs").read_text().splitlines()
    assert len(installs) == 2
    assert "torch==2.13.0" in installs[1]
