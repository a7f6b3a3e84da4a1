"""The commands over many runs. Each returns its exit status."""

import logging
import signal
import sys
from argparse import Namespace
from pathlib import Path

from hf_nullspace.errors import require

logger = logging.getLogger(__name__)


def sweep(args: Namespace) -> int:
    from hf_nullspace.experiment.jobs import LOGS, Workers, is_finished
    from hf_nullspace.experiment.sweep import expand

    output_dir, (index, count) = Path(args.output_dir).expanduser(), args.shard
    jobs = expand(args.recipes, args.grid, args.settings)[index::count]
    left = [job for job in jobs if not is_finished(job, output_dir)]
    if args.dry_run:
        to_run = {job.name for job in left}
        print("\n".join(f"{job.name}\t{'to run' if job.name in to_run else 'finished'}" for job in jobs))
        return 0
    failures = {}
    if left:
        from hf_nullspace.experiment.plan import require_known_keys

        require_known_keys({key for job in left for key in job.values()})
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running jobs are stopped too
        logger.info("%d of %d runs are left. Their logs are in %s.", len(left), len(jobs), output_dir / LOGS)
        failures = Workers(output_dir, args.jobs).run(left)
    print(f"{len(left) - len(failures)} finished, {len(jobs) - len(left)} skipped as finished, {len(failures)} failed.")
    for name, why in failures.items():
        print(f"hf-nullspace: {name} failed: {why}", file=sys.stderr)
    return int(bool(failures))


def report(args: Namespace) -> int:
    from hf_nullspace.reporting.report import PAGE, write_report

    folders = [Path(folder).expanduser() for folder in args.folders]
    output_dir = Path(args.output_dir).expanduser() if args.output_dir else folders[0]
    require(not output_dir.is_file(), f"The output_dir {output_dir} is not a folder.")
    print(write_report(folders, output_dir))
    logger.info("The page is %s, beside the tables and the plots.", output_dir / PAGE)
    return 0
