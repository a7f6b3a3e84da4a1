"""CPU threads, when several processes share a machine."""

import os

import psutil


def available_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def wanted_threads() -> int:
    """For work that torch does not share out: as many as it would take."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return (chosen.isdecimal() and int(chosen)) or available_cores()


def undo_launcher_thread_limit() -> None:
    """Share the machine's cores among its processes, unless the user chose a number of threads.

    `accelerate launch` sets `OMP_NUM_THREADS=1` when it is given no number, which leaves all other cores idle in a
    CPU run and while images are decoded. Only the launcher's own command line and environment tell that default
    from a choice.
    """
    launcher = psutil.Process().parent()
    if "ACCELERATE_MIXED_PRECISION" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1" or not launcher:
        return
    try:
        words = launcher.cmdline()
        chosen = "OMP_NUM_THREADS" in launcher.environ() or any(word.startswith("--num_cpu_threads") for word in words)
    except psutil.Error:
        return
    if not chosen and any("accelerate" in word for word in words):
        import torch  # here, since an ONNX export counts cores without it

        torch.set_num_threads(max(1, available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
