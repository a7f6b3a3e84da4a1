from datetime import timedelta

import pytest
import torch

from hf_nullspace.runtime import hardware
from hf_nullspace.runtime.hardware import Hardware
from tests.support import colours, start


@pytest.mark.parametrize(("asked", "compiles"), [({}, False), ({"torch_compile": True}, True)])
def test_compiling_that_nobody_asked_for_is_left_out_where_it_fails(asked, compiles, monkeypatch, caplog):
    def failing(function):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch, "compile", failing)
    hardware._can_compile.cache_clear()
    gpu = Hardware(torch.device("cuda"), torch.bfloat16)
    assert gpu.wants_compiling({"num_train_epochs": 4} | asked, 50_000) == compiles


def test_the_process_group_starts_with_the_timeout(monkeypatch):
    seen, original = {}, hardware.PartialState
    monkeypatch.setattr(hardware, "PartialState", lambda **options: seen.update(options) or original(cpu=True))
    Hardware.choose({"ddp_timeout": 7})
    assert seen["timeout"] == timedelta(seconds=7)


def test_compiled_trgp_makes_no_new_graphs_for_later_tasks(clip, tasks):
    graphs, counts = [], []
    torch._dynamo.reset()
    classifier = start(clip, "trgp", torch_compile=False)
    classifier.backbone.compile_layers(lambda graph, inputs: graphs.append(graph) or graph.forward, None)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for task in [*tasks, tasks[0]]:
            classifier.learn(task, assess=False)
            counts.append(len(graphs))
    assert 0 < counts[1] == counts[3]


@pytest.mark.parametrize("base", ["clip", "alexnet"])
def test_dropping_the_last_batch_leaves_a_small_task_its_only_one(base, checkpoints):
    classifier = start(checkpoints[base], "finetune", dataloader_drop_last=True)
    assert classifier.learn(colours(train=1)["train"]).steps == 2
