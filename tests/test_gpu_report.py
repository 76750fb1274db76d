"""`python -m tests.gpu` keeps working, though most machines have no GPU to run it on."""

import re

import pytest

from tests.examples import ROOT, launch

# None of these is on every GPU machine. The ranks and pytest, which are other processes, get the same blocks.
ABSENT = ["fbgemm_gpu", "numba", "jsonargparse", "torchdata", "pandas"]


@pytest.mark.slow
def test_the_report_runs_on_cpu_without_the_optional_packages(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    arguments = ["--device=cpu", "-k", "offloaded or checkpoint", "--steps", "small"]
    output = launch(ROOT, "-m", "tests.gpu", *arguments, path=[tmp_path])
    assert re.search(r"^nccl-1: \d+ passed.*\ngloo-2: \d+ passed", output, re.MULTILINE), output
    assert re.search(r"^small +[\d.]+ +1.00x +[\d.]+ +[\d.]+x$", output, re.MULTILINE)
    assert "PASSED in" in output
