from functools import partial

import pytest

from tests.test_docs import blocks
from tests.training.language import llama, tokenizer


def test_the_examples_run_in_trl(tmp_path, monkeypatch, capsys):
    trl = pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # TRL then sends no telemetry
    monkeypatch.setattr(trl, "SFTConfig", partial(trl.SFTConfig, use_cpu=True))
    llama().save_pretrained("tiny"), tokenizer().save_pretrained("tiny")
    exec("".join(blocks("docs/peft.md", "python")).replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny"), {})
    assert capsys.readouterr().out.endswith("\n3\n")
