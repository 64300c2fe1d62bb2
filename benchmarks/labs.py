"""Each lab's time and peak memory, on two cores and on one. Linux only.

    python benchmarks/labs.py [LAB ...] [--world-size N] [--cores 2 1] [--offline]

Memory is the proportional set size (PSS) of `labkit run`, its kernel and every process below them, summed.
PSS divides each shared page among the processes that map it, so forked ranks do not count torch again. It
also leaves out the share of any other program that has the same libraries loaded: run this on a quiet machine.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from harness import machine

from labkit.course import catalog
from labkit.course.errors import UsageError
from labkit.style import count

LIMIT = 1_500_000_000  # bytes; Binder gives 2 GB, and JupyterLab needs some of them
INTERVAL = 0.1  # seconds between samples
OFFLINE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak: int
    passed: bool

    @property
    def cells(self) -> list[str]:
        return [
            f"{self.seconds:.0f} s" + ("" if self.passed else " **failed**"),
            f"{self.peak / 1e6:,.0f} MB" + ("" if self.peak <= LIMIT else " **over**"),
        ]


def total_pss(root: psutil.Process, known: set[psutil.Process]) -> int:
    """``known`` remembers descendants, so that one whose parent has ended still counts."""
    with suppress(psutil.Error):
        known.update([root, *root.children(recursive=True)])
    total = 0
    for process in list(known):
        try:
            total += process.memory_full_info().pss
        except psutil.NoSuchProcess:
            known.discard(process)
        except psutil.AccessDenied:  # a process in the middle of exec or exit
            continue
    return total


def measure(command: list[str], cores: list[int]) -> Measured:
    peak, known, start = 0, set[psutil.Process](), time.perf_counter()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with psutil.Popen(
            command, stdout=log, stderr=log, preexec_fn=lambda: os.sched_setaffinity(0, cores)
        ) as runner:
            while runner.poll() is None:
                peak = max(peak, total_pss(runner, known))
                time.sleep(INTERVAL)
            passed = runner.poll() == 0
        seconds = time.perf_counter() - start
        if not passed:
            log.seek(0)
            print(log.read(), file=sys.stderr)
    return Measured(seconds, peak, passed)


def why_not_offline() -> str | None:
    """What keeps us from a network namespace whose only interface is loopback."""
    code = "import psutil; print(*(name for name, it in psutil.net_if_stats().items() if it.isup))"
    try:
        done = subprocess.run([*OFFLINE, sys.executable, "-c", code], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return None if done.stdout.split() == ["lo"] else done.stderr.strip() or f"it has {done.stdout.strip()}"


def parse(available: int) -> tuple[argparse.Namespace, list[Path]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("labs", nargs="*", metavar="LAB", help="as for labkit run (default: the whole course)")
    add("--world-size", type=int, default=2, metavar="N", help="default: %(default)s")
    add("--cores", type=int, nargs="+", default=[2, 1], metavar="N", help="one run for each (default: 2 1)")
    add("--offline", action="store_true", help="run in a network namespace that has only loopback")
    args = parser.parse_args()
    if not all(1 <= cores <= available for cores in args.cores):
        parser.error(f"--cores takes numbers from 1 to {available} on this machine")
    if args.offline and (why := why_not_offline()):
        parser.error(f"--offline needs unshare, ip and the right to make namespaces: {why}")
    try:
        return args, catalog.select(args.labs, catalog.course_dir())
    except UsageError as error:
        parser.error(str(error))


def row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    if sys.platform != "linux":
        sys.exit("This benchmark needs Linux, for PSS and for pinning to cores.")
    available = sorted(os.sched_getaffinity(0))
    args, labs = parse(len(available))
    print(f"{machine()}; world size {args.world_size}{'; loopback only' * args.offline}\n")
    row(["Lab", *(f"{what}, {count(n, 'core')}" for n in args.cores for what in ("Time", "Peak memory"))])
    row([":--", *["--:"] * 2 * len(args.cores)])
    run = [*OFFLINE * args.offline, sys.executable, "-m", "labkit", "run", f"--world-size={args.world_size}"]
    good = True
    for lab in labs:
        results = [measure([*run, str(lab)], available[:cores]) for cores in args.cores]
        row([lab.stem, *(cell for result in results for cell in result.cells)])
        good &= all(result.passed and result.peak <= LIMIT for result in results)
    return 0 if good else 1


if __name__ == "__main__":
    raise SystemExit(main())
