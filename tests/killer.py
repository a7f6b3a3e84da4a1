"""Runs one command in forked processes, and stops each at another moment. Forking saves the imports."""

import json
import os
import random
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

from tqdm import tqdm

import hf_nullspace.classifier.learn
import hf_nullspace.experiment.run  # noqa: F401
from hf_nullspace.cli import main
from hf_nullspace.training.steps import ProjectedSteps

# A moment is a call of one of these: a training step, or a point within a save.
MOMENTS = [(ProjectedSteps, "_after_step"), (os, "fsync"), (Path, "rename"), (Path, "replace"), (Path, "rmdir")]


def in_fork(words, stop_at=None, stop_after=None, how=signal.SIGKILL, log=None):
    """The exit code, which is minus the signal for a killed process. `stop_after` is in seconds."""
    if pid := os.fork():
        if stop_after is not None:
            time.sleep(stop_after)
            os.kill(pid, how)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    passed = []

    def watch(owner, name, original):
        def watched(*args, **kwargs):
            passed.append(name)
            if len(passed) - 1 == stop_at:
                signal.raise_signal(how)
            return original(*args, **kwargs)

        setattr(owner, name, watched)

    for owner, name in MOMENTS:
        watch(owner, name, getattr(owner, name))
    status = main(list(map(str, words)))
    if log:
        log.write_text(json.dumps(passed))
    os._exit(status)


def count_moments(words, folder):
    assert in_fork(words, log=folder / "moments") == 0
    return len(json.loads((folder / "moments").read_text()))


def train(folder, count, words):
    """Kills at evenly spread moments, and then runs the command again."""
    total = count_moments(["train", *words, "--output_dir", folder / "unbroken"], folder)
    for moment in sorted({1 + (total - 2) * n // (count - 1) for n in range(count)}):
        command = ["train", *words, "--output_dir", folder / f"killed-{moment}"]
        assert in_fork(command, stop_at=moment) == -signal.SIGKILL
        assert in_fork(command) == 0


def change(folder, count, words, name):
    """Kills a command that changes a model, on copies of `old`: half by the clock and half at a moment.

    Ctrl-C stops five more.
    `stopped-N` is what was left. For some, `again-N` is that after running the command again.
    """

    def command(copy, source="old"):
        return [name, shutil.copytree(folder / source, folder / copy), *words]

    main(list(map(str, command("warm"))))  # here, so that no fork pays for the libraries' late imports
    start = time.monotonic()
    total = count_moments(command("unbroken"), folder)
    seconds, draw = time.monotonic() - start, random.Random(0)
    stops = [{"stop_at": moment} for moment in draw.sample(range(total), count // 2)]
    stops += [{"stop_after": draw.uniform(0, seconds)} for _ in range(count - len(stops))]
    stops += [{"stop_at": (total - 1) * n // 4, "how": signal.SIGINT} for n in range(5)]
    for index, stop in enumerate(stops):
        status = in_fork(command(f"stopped-{index}"), **stop)
        assert status == (130 if "how" in stop else -signal.SIGKILL) or (status == 0 and "stop_after" in stop)
        if index % 3 == 0 or "how" in stop:
            # A correction that had finished has nothing left to act on, and says so.
            assert in_fork(command(f"again-{index}", f"stopped-{index}")) in ((0,) if name == "learn" else (0, 2))


if __name__ == "__main__":
    tqdm.set_lock(threading.RLock())  # its own is shared among forks, and a killed one would hold it for ever
    folder, count, name, *words = Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
    train(folder, count, words) if name == "train" else change(folder, count, words, name)
