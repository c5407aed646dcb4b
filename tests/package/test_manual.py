"""Every example, and every code block of the manual, runs."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
ACCURACY = (r"accuracy ([\d.]+)%", 80, 100)
RESULTS = {
    "char_lm.py": (r"tokens in (\d+) steps", 100, 100),
    "federated_rounds.py": (r"round 4  loss ([\d.]+)", 0, 0.01),
    "gpt_muon.py": (r"cooldown: validation loss ([\d.]+)", 2, 2.6),
    "ode_adam_lbfgs.py": (r"after L-BFGS: largest error (\S+)", 0, 0.005),
    "polynomial_hapi.py": (r"loss ([\d.]+)", 0, 0.5),
    "trainer_lora.py": (r"validation loss fell by ([\d.]+)", 0.02, 1),
}
"""What each example must print: a pattern, and the bounds of its number."""

pytestmark = pytest.mark.usefixtures("own_registry")


@pytest.mark.parametrize(
    "page", [pytest.param(PAGES[0], marks=pytest.mark.paddle), *PAGES[1:]], ids=lambda page: page.name
)
def test_code_blocks(page, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setitem(sys.modules, "page", module := ModuleType("page"))
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    assert {kind for kind, _, _ in blocks} <= {"python", "console", "yaml", "json", "sh", "text"}
    for _, title, text in blocks:
        if title:
            Path(title).write_text(text, encoding="utf-8")
    for kind, title, text in blocks:
        if kind == "python" and not title:
            exec(compile(text, page.name, "exec"), vars(module))
        for command in re.findall(r"^\$ (epochend .*)", text * (kind == "console"), re.MULTILINE):
            process = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=60)
            assert process.returncode == 0, f"{command}\n{process.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    "name", sorted({path.name for path in ROOT.glob("examples/*.py")} - {"three_hosts.py"})
)
def test_example(name, monkeypatch, capsys):
    """three_hosts.py is run from an installed wheel."""
    arguments = []
    if name == "trainer_lora.py":  # its default model would be downloaded
        from tiny_transformers import save_language_model

        save_language_model("tiny")
        arguments = ["--model", "tiny", "--steps", "8"]
    monkeypatch.setattr("sys.argv", [name, *arguments])
    pattern, low, high = RESULTS.get(name, ACCURACY)
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    result = re.findall(pattern, capsys.readouterr().out)[-1]
    assert low <= float(result) <= high
    if Path("runs").exists():  # started again, a finished run gives the same result
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        assert re.findall(pattern, capsys.readouterr().out)[-1] == result
