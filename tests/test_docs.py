"""Runs the code in the manual."""

import re
import runpy
import sys

import pytest

from tests.support.machines import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.usefixtures("own_folders", "on_cpu")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert" in source
    exec(compile(source, page, "exec"), {})


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def last_percentage(example, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [example, *arguments])
    runpy.run_path(str(ROOT / "docs/examples" / example), run_name="__main__")
    return float(re.findall(r"([-\d.]+)%", capsys.readouterr().out)[-1])


@pytest.mark.slow
def test_induction_heads(tmp_path, monkeypatch, capsys):
    arguments = "--quick", "--plot", str(tmp_path / "a.png")
    assert last_percentage("induction_heads.py", monkeypatch, capsys, *arguments) > 90
    assert (tmp_path / "a.png").stat().st_size


@pytest.mark.slow
def test_flax_linen(monkeypatch, capsys):
    assert last_percentage("flax_linen.py", monkeypatch, capsys) > 90
