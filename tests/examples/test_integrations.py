"""The examples that put a head into other people's training code. Each must learn its task."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest


def parse_accuracies(output):
    return [float(value) for value in re.findall(r"accuracy ([\d.]+)", output)]


@pytest.mark.parametrize("name", ["with_lightning", "with_trainer"])
def test_learns(name, tmp_path, capsys):
    import_module(f"examples.{name}").main(str(tmp_path))
    assert min(parse_accuracies(capsys.readouterr().out)) > 0.95


def test_plain_loop_learns(capsys):
    import_module("examples.plain_loop").main()
    assert min(parse_accuracies(capsys.readouterr().out)) > 0.95


def test_learns_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--standalone", "--local-addr=127.0.0.1", "-m", "examples.with_torchrun"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=300)
    assert min(parse_accuracies(output)) > 0.95
