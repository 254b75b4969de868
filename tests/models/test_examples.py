import re
import runpy

import pytest

from tests.support.machines import ROOT

pytestmark = pytest.mark.slow


def main_of(example):
    return runpy.run_path(str(ROOT / "docs/examples" / example))["main"]


def test_training_learns_and_resumes_exactly(tmp_path, capsys):
    main, text = main_of("train_bytes.py"), tmp_path / "text.txt"
    text.write_bytes(("The café is shut.\r\n\r\nA cat sat down.\r\n\r\n" * 9).encode("utf-8-sig"))
    for run, steps in [("straight", 40), ("resumed", 15), ("resumed", 40)]:
        main([str(tmp_path / run), "--steps", str(steps), "--text", str(text)])
    printed = capsys.readouterr().out
    assert float(re.findall(r"([\d.]+) bits", printed)[-1]) < 0.5
    assert printed.endswith("\nThe café is shut.\n")
    straight, resumed = (path.read_bytes() for path in tmp_path.glob("*/step-40/model.safetensors"))
    assert straight == resumed


def test_continuous_batching_answers_as_generate_does(either, tmp_path, capsys):
    either.save_pretrained(tmp_path)
    main_of("continuous_batching.py")(["--model", str(tmp_path)])
    assert "12 of 12 answers" in capsys.readouterr().out
