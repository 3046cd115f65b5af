"""The built wheel, in a new environment with no torch, away from the checkout."""

import json
import shutil
import subprocess
import sys
import venv
import zipfile

import httpx
import pytest

from .support import ROOT, run, serving

PACKAGES = ("checkpoints", "cli", "export", "runtime", "service", "tasks", "training")

pytestmark = pytest.mark.install


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that no stale build output can fill a gap in the packaging."""
    folder = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, source], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_and_data_file(source, wheel):
    files = (path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file())
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("maskwell/")}
    assert packed == {f"maskwell/{path.relative_to(source)}" for path in files}


def test_it_exports_predicts_evaluates_and_serves_without_torch(wheel, checkpoints, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python, maskwell = [tmp_path / "env/bin/python"], [tmp_path / "env/bin/maskwell"]

    def succeed(command, *arguments, **options):
        done = run(*arguments, command=command, cwd=tmp_path, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    # Without the pins, as users install it, so that a dependency's new release shows here.
    succeed(python, "-m", "pip", "install", "--no-compile", wheel)
    installed = succeed(python, "-m", "pip", "list", "--format=json")
    assert not {"torch", "transformers"} & {package["name"] for package in json.loads(installed)}

    succeed(maskwell, "export", checkpoints / "multi-label", "--name", "mine")
    row = json.loads(succeed(maskwell, "predict", "mine", "--input", "-", input="Fine.\n"))
    table = "text,labels\nFine.,late\n"
    assert "f1" in succeed(maskwell, "evaluate", "mine", "--data", "-", input=table)
    with serving(command=maskwell, cwd=tmp_path) as server:
        reply = httpx.post(f"{server.url}/models/mine", json={"inputs": "Fine."})
    assert reply.json() == [row["result"]]
