"""Commands that each have a process of their own, forked from one that has made the slow imports.

The Hub's client reads its address as it is imported, so one parent serves one environment.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parent.parent
STREAMS = ("stdout", "stderr")


@contextmanager
def forked_commands(cwd, env):
    """Gives a function that runs `hf-nullspace` with these words, and returns as `subprocess.run` does."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    env = os.environ | env | {"PYTHONPATH": str(ROOT)}
    with (
        TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, "-m", "tests.forks", folder], cwd=cwd, env=env, **pipes) as parent,
    ):

        def run(*words, status=0):
            print(json.dumps(list(map(str, words))), file=parent.stdin)
            code = int(parent.stdout.readline())
            process = subprocess.CompletedProcess(words, code, *(Path(folder, name).read_text() for name in STREAMS))
            assert code == status, process.stderr[-4000:]
            return process

        yield run


def serve(folder):
    import hf_nullspace.experiment.run  # noqa: F401
    from hf_nullspace.cli import main

    for line in sys.stdin:
        if pid := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
            continue
        for number, name in enumerate(STREAMS, 1):
            os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
        status = main(json.loads(line))
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
