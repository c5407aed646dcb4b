"""The package as users get it: installed outside the checkout, and with no framework."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from epochend import callbacks, core

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def run_command(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_installed(requirement, example):
    """Run an example from a directory that has a `core/` and a `callbacks.py` of the user's own."""
    run_command(*PIP, "install", *OFFLINE, "--target", "site", requirement)
    for part in ("core", "callbacks"):
        expected, actual = (
            {path.relative_to(base) for path in base.rglob("*") if path.suffix in (".py", ".typed")}
            for base in (ROOT / part, Path("site/epochend", part))
        )
        assert actual == expected
    Path("core").mkdir()
    for path in ("core/__init__.py", "callbacks.py"):
        Path(path).write_text("MINE = True\n")
    checks = "\nimport callbacks as a, core as b, epochend.core as c\nprint(a.MINE, b.MINE, c.__file__)\n"
    Path("train.py").write_text((ROOT / "examples" / example).read_text() + checks)
    output = run_command(
        sys.executable, "train.py", env={**os.environ, "PYTHONPATH": str(Path("site").absolute())}
    )
    assert f"True True {Path('site').absolute()}" in output
    return output


@pytest.fixture
def source():
    for part in ("core", "callbacks"):
        shutil.copytree(ROOT / part, Path("source", part), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    return Path("source").absolute()


@pytest.mark.paddle
def test_install_from_a_wheel(source):
    run_command(*PIP, "wheel", *OFFLINE, source)
    output = run_installed(*Path().glob("*.whl"), "three_hosts.py")
    results = re.findall(r"test accuracy ([\d.]+)% after (\d+) updates", output)
    assert [float(accuracy) > 93 for accuracy, _ in results] == [True] * 3
    assert len({updates for _, updates in results}) == 1
    assert "applied rates: 0\n" in output
    assert Path("three_hosts.png").stat().st_size > 10_000


def test_install_from_a_git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "source"]):
        run_command(*git, *command)
    run_installed(f"git+{source.as_uri()}", "numpy_loop.py")


def test_import_loads_no_third_party_package():
    code = (
        "import sys; before = set(sys.modules); import epochend.callbacks as c; from epochend.core import *\n"
        "c.LoopHook, c.PaddleCallback, c.LRScheduler, c.Checkpoint, c.History, c.ReduceOnPlateau\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert set(run_command(sys.executable, "-c", code).split()) - {"_missing_stdlib_info"} == {"epochend"}


@pytest.mark.parametrize(
    ("adapter", "extra"), [("LightningCallback", "lightning"), ("PaddleCallback", "paddle")]
)
def test_missing_framework_names_its_extra(adapter, extra):
    code = (
        "import sys; sys.modules.update(torch=None, paddle=None, lightning=None, pytorch_lightning=None)\n"
        "from epochend.callbacks import *\n"
        f"try: {adapter}([])\n"
        "except ImportError as error: print(error)"
    )
    assert f"epochend[{extra}]" in run_command(sys.executable, "-c", code)


@pytest.mark.parametrize(
    "module", [core, core.schedules, core.optimizers, callbacks], ids=lambda each: each.__name__
)
def test_every_public_name_has_a_docstring(module):
    public = {name: getattr(module, name) for name in module.__all__}
    for name, value in list(public.items()):
        if inspect.isclass(value) and not name.endswith("Callback"):
            own = [
                key
                for key, each in vars(value).items()
                if inspect.isroutine(each) or isinstance(each, property)
            ]
            public |= {f"{name}.{key}": getattr(value, key) for key in own if not key.startswith("_")}
    assert [name for name, value in public.items() if not inspect.getdoc(value)] == []
