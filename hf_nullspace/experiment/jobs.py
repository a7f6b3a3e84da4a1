"""Running a sweep's jobs, each in a process of its own, so that one's failure is not another's."""

import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from threading import Lock

from hf_nullspace.errors import require
from hf_nullspace.experiment.sweep import Job
from hf_nullspace.files import current
from hf_nullspace.reporting.runs import RESULTS, digest
from hf_nullspace.settings import dump_yaml

logger = logging.getLogger(__name__)

LOGS, _DONE = "logs", ".nullspace-finished"


def is_finished(job: Job, output_dir: Path) -> bool:
    """True if a sweep has finished this very job there. For any other, `train` decides."""
    folder = output_dir / job.name
    marked = (folder / _DONE).is_file() and (folder / _DONE).read_bytes() == digest(job.values()).encode()
    return marked and current(folder, RESULTS).is_file()


class Workers:
    """`count` jobs at once. They share the cores, and take the GPUs in turn."""

    def __init__(self, output_dir: Path, count: int | None) -> None:
        import torch

        from hf_nullspace.runtime.threads import available_cores

        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = [*(visible.split(",") if visible else map(str, range(2**10)))][: torch.cuda.device_count()]
        self.output_dir, self.count = output_dir, count or len(gpus) or 1
        self._places: SimpleQueue[dict[str, str]] = SimpleQueue()
        threads = {"OMP_NUM_THREADS": str(max(available_cores() // self.count, 1))} if self.count > 1 else {}
        for place in range(self.count):
            gpu = {"CUDA_VISIBLE_DEVICES": gpus[place % len(gpus)]} if gpus else {}
            self._places.put(threads | dict(os.environ) | gpu | {"PYTHONIOENCODING": "utf-8"})
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock, self._stopped = Lock(), False

    def run(self, jobs: Sequence[Job]) -> dict[str, str]:
        """Why each job that failed did."""
        folders = (self.output_dir, *self.output_dir.parents)
        require(not any(path.is_file() for path in folders), f"The output_dir {self.output_dir} is not a folder.")
        with ThreadPoolExecutor(self.count) as pool:
            try:
                return {job.name: why for job, why in zip(jobs, pool.map(self._run, jobs), strict=True) if why}
            finally:
                with self._lock:
                    self._stopped = True
                    for process in self._running:
                        process.terminate()

    def _run(self, job: Job) -> str | None:
        folder, log = self.output_dir / job.name, self.output_dir / LOGS / f"{job.name}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        environment = self._places.get()
        # The settings go in a folder that only this user can read, since one may be a token.
        with TemporaryDirectory() as scratch:
            recipe = Path(scratch, "job.yaml")
            recipe.write_bytes(dump_yaml({"extends": str(job.recipe), "disable_tqdm": True, **job.settings}).encode())
            command = [sys.executable, "-m", "hf_nullspace", "train", str(recipe), f"--output_dir={folder}"]
            try:
                status = self._wait(command, environment, log)
            finally:
                self._places.put(environment)
        if status == 0:
            (folder / _DONE).write_bytes(digest(job.values()).encode())
        if not self._stopped:
            logger.info("%s %s", "Failed:" if status else "Finished:", job.name)
        return f"{_last_words(log, status)} ({log})" if status else None

    def _wait(self, command: list[str], environment: dict[str, str], log: Path) -> int:
        with self._lock:
            if self._stopped:
                raise InterruptedError
            with log.open("ab") as output:
                process = subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )
            self._running.add(process)
        status = process.wait()
        with self._lock:
            self._running.remove(process)
        return status


def _last_words(log: Path, status: int) -> str:
    if status < 0:
        return f"killed by signal {-status}"
    text = log.read_text(encoding="utf-8", errors="replace").strip()
    return " ".join(text.rpartition("hf-nullspace: error: " if status == 2 else "\n")[2].split())
