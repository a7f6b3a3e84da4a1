"""What differs away from a Linux terminal. Windows and macOS themselves are not tried."""

import io
import sys

import pytest
import torch

from hf_nullspace.cli import main
from hf_nullspace.experiment.results import peak_memory_bytes
from hf_nullspace.runtime.progress import progress_bar


@pytest.mark.parametrize(("terminal", "show"), [(True, True), (False, True), (True, False)])
def test_a_bar_is_drawn_only_on_a_terminal(terminal, show):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    with progress_bar(range(3), "Reading", show, file=stream) as bar:
        bar.refresh()
        assert list(bar) == [0, 1, 2]
    assert bool(stream.getvalue()) == (terminal and show)


def test_memory_is_measured_with_no_resource_module(monkeypatch):
    peak = peak_memory_bytes(torch.device("cpu"))
    monkeypatch.setitem(sys.modules, "resource", None)
    assert 10**8 < peak_memory_bytes(torch.device("cpu")) < 1.1 * peak


def test_a_name_that_the_outputs_encoding_lacks_is_escaped(model, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", output)
    assert main(["classes", model, "--rename", "cat", "猫"]) == 0
    assert rb"\u732b" in output.buffer.getvalue()
