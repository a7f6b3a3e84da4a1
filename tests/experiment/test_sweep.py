import json
import re

import pytest

from hf_nullspace import UsageError
from hf_nullspace.cli import main
from hf_nullspace.cli.parser import parse_command
from hf_nullspace.experiment.jobs import Workers
from hf_nullspace.experiment.sweep import expand
from tests.support import QUICK, flags, python


def test_the_grids_values_and_the_other_flags():
    words = "sweep a b --grid seed=1,2 class_order=[1,2],7 --grid method_args.p=1e-2 --output_dir x --bf16 false"
    args = parse_command(words.split())
    assert args.grid == {"seed": [1, 2], "class_order": [[1, 2], 7], "method_args.p": [0.01]}
    assert (args.recipes, args.settings) == (["a", "b"], {"bf16": "false"})


def test_folders_are_plain_distinct_and_inside_the_sweeps():
    jobs = expand(["quickstart"], {"prompt": ["../../a {}", "../../a, {}", "x" * 300], "seed": [1, 1]}, {})
    assert len({job.name for job in jobs}) == len(jobs) == 3
    assert all(re.fullmatch(r"quickstart/prompt=[\w.,=+-]{1,160}", job.name) for job in jobs)


def test_a_sweep_file_and_the_command_line(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: quickstart\n")
    text = "grid: {seed: [1, 2]}\nruns:\n- {recipes: [mine.yaml], grid: {num_tasks: [2, 5]}}\n"
    text += "- {recipes: [cars/gpm], settings: {bf16: false}}"
    (tmp_path / "sweep.yaml").write_text(text)
    source = [str(tmp_path / "sweep.yaml")]
    assert len(expand(source, {}, {})) == 6
    jobs = expand(source, {"seed": [9]}, {"num_tasks": "3"})
    assert [job.name for job in jobs] == ["mine/seed=9", "cars/gpm/bf16=false,seed=9"]
    assert [(job.values()["num_tasks"], job.values()["seed"]) for job in jobs] == [("3", 9)] * 2
    (tmp_path / "sweep.yaml").write_text(text.replace("settings", "setings"))
    with pytest.raises(UsageError, match="Did you mean 'settings'"):
        expand(source, {}, {})


@pytest.mark.parametrize("first", [0, 1])
def test_shards_cover_each_run_once(first, capsys, tmp_path):
    for shard in range(first, first + 3):
        main(
            [
                "sweep",
                "quickstart",
                "--grid",
                "seed=0,1,2,3,4",
                "--output_dir",
                str(tmp_path),
                "--dry_run",
                f"--shard={shard}/3",
            ]
        )
    assert sorted(capsys.readouterr().out.splitlines()) == [f"quickstart/seed={seed}\tto run" for seed in range(5)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("quickstart --grid sead=1,2", "Did you mean 'seed'"),
        ("quickstart --grid seed", "KEY=V1,V2"),
        ("quickstart --grid seed=1,2 --seed 3", "both in --grid and a flag"),
        ("quickstart --shard 4/3", "--shard takes I/N"),
        ("sweeps/dmnsp_zeat", "Did you mean 'sweeps/dmnsp_zeta'"),
    ],
)
def test_a_mistake_starts_nothing(words, message, capsys, tmp_path):
    assert main(["sweep", *words.split(), "--output_dir", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.parametrize(("count", "expected"), [(None, ["3", "5"]), (3, ["3", "5", "3"])])
def test_jobs_take_the_visible_gpus_in_turn(count, expected, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    workers = Workers(tmp_path, count)
    assert [workers._places.get()["CUDA_VISIBLE_DEVICES"] for _ in range(workers.count)] == expected


def test_a_sweep_survives_a_failure_skips_what_is_finished_and_gives_a_report(clip, colours_on_disk, tmp_path):
    settings = QUICK | {"model_name_or_path": clip, "dataset_name": colours_on_disk, "num_tasks": 2, "class_order": 0}
    words = ["-m", "hf_nullspace", "sweep", "cifar100/dmnsp", "--output_dir", tmp_path, "--jobs", 2, *flags(settings)]
    first = python(*words, "--grid", "seed=-1,1,2", status=1)
    assert first.stdout == "2 finished, 0 skipped as finished, 1 failed.\n"
    assert "cifar100/dmnsp/seed=-1 failed: seed=-1 must be at least 0" in first.stderr
    assert python(*words, "--grid", "seed=1,2").stdout.startswith("0 finished, 2 skipped")
    assert "weight_decay: 0.0 before" in python(*words, "--grid", "seed=1", "--weight_decay", 1, status=1).stderr

    lasts = [json.loads(path.read_text())["metrics"]["last"] for path in tmp_path.rglob("results.json")]
    assert re.search(rf"dmnsp +2 .* {sum(lasts) / 2:.2f} ± ", python("-m", "hf_nullspace", "report", tmp_path).stdout)
    assert (tmp_path / "cifar100/dmnsp/seed=1/report.html").read_text().count("<img") == 4
