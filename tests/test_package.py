"""The package as a user meets it: its names, its imports, and installing it."""

import pkgutil
import shutil
import subprocess
import sys

import pytest

import lightning_gpustats
from tests.support import ROOT

ONE_LINER = """
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger
import lightning_gpustats
from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor
callbacks = [GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback()]
Trainer(callbacks=callbacks, max_steps=5, accelerator="cpu", logger=CSVLogger(".")).fit(BoringModel())
print(lightning_gpustats.__file__)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_public_names():
    assert lightning_gpustats.__all__ == [
        "EmbeddingStatsMonitor",
        "GPUStatsMonitor",
        "MFUMonitor",
        "MemStats",
        "MemoryTracerCallback",
        "TimeTracerCallback",
        "estimate_memory",
        "get_log_level",
        "load_report",
        "log_to_file",
        "monitor",
        "register_flop_formula",
        "set_log_level",
    ]
    assert all(getattr(lightning_gpustats, name).__doc__ for name in lightning_gpustats.__all__)
    assert {name for name in dir(lightning_gpustats) if name[0] != "_"} == set(lightning_gpustats.__all__)
    modules = pkgutil.walk_packages(lightning_gpustats.__path__, "lightning_gpustats.")
    assert [module.name for module in modules if "._" not in module.name] == []


def test_importing_the_package_imports_neither_torch_nor_lightning():
    script = "import sys, lightning_gpustats; print([name for name in ('torch', 'lightning') if name in sys.modules])"
    assert run(sys.executable, "-c", script, cwd=ROOT).stdout == "[]\n"


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_importing_a_callback_leaves_a_silenced_lightning_silent(package):
    script = f"""
import logging, {package} as pl
logging.getLogger("{package}").setLevel(logging.ERROR)
from lightning_gpustats import GPUStatsMonitor
pl.Trainer(callbacks=[GPUStatsMonitor()], accelerator="cpu", logger=False)
"""
    assert "GPU available" not in run(sys.executable, "-c", script, cwd=ROOT).stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_one_liner_runs_outside_the_checkout(tmp_path, monkeypatch, source):
    pytest.importorskip("hatchling")
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "lightning_gpustats", project / "lightning_gpustats")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", project)
        requirement = next((tmp_path / "dist").glob("*.whl"))
    else:
        git = ["git", "-C", project, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *arguments)
        requirement = f"git+{project.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert run(sys.executable, "-c", ONE_LINER).stdout.splitlines()[-1].startswith(str(site))
    header = (tmp_path / "lightning_logs" / "version_0" / "metrics.csv").read_text().splitlines()[0]
    assert {"batch_time/intra_step_ms", "flops/per_batch", "memory/peak_mib"} <= set(header.split(","))
    run(site / "bin" / "lightning-gpustats", "report", "lightning_logs", "--html", "report.html")
    assert (tmp_path / "report.html").stat().st_size > 0
    assert (site / "lightning_gpustats" / "py.typed").exists()
