"""Runs one command in forked processes, and kills each with SIGKILL at another moment. Forking saves the imports."""

import json
import os
import signal
import sys
from pathlib import Path

import hf_nullspace.experiment.run  # noqa: F401
from hf_nullspace.cli import main
from hf_nullspace.training.steps import ProjectedSteps

# A moment is a call of one of these: a training step, or a point within a save.
MOMENTS = [(ProjectedSteps, "_after_step"), (os, "fsync"), (Path, "rename"), (Path, "replace"), (Path, "rmdir")]


def in_fork(words, kill_at=None, log=None):
    """The exit code, which is minus the signal for a killed process."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    passed = []

    def watch(owner, name, original):
        def watched(*args, **kwargs):
            if len(passed) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            passed.append(name)
            return original(*args, **kwargs)

        setattr(owner, name, watched)

    for owner, name in MOMENTS:
        watch(owner, name, getattr(owner, name))
    status = main(words)
    if log:
        log.write_text(json.dumps(passed))
    os._exit(status)


if __name__ == "__main__":
    folder, count, words = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    assert in_fork([*words, "--output_dir", str(folder / "unbroken")], log=folder / "moments") == 0
    total = len(json.loads((folder / "moments").read_text()))
    for moment in sorted({1 + (total - 2) * n // (count - 1) for n in range(count)}):
        command = [*words, "--output_dir", str(folder / f"killed-{moment}")]
        assert in_fork(command, kill_at=moment) == -signal.SIGKILL
        assert in_fork(command) == 0
