#!/usr/bin/env python3
"""Tests and measures mtier's CUDA paths on this machine, in at most nine minutes.

What matters most comes first, and each result is written as it comes.
"""

from __future__ import annotations

import argparse
import contextlib
import difflib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
SIMULATED = "FAKE_CUDA_CLOCK" in os.environ
NOT_A_GPU = "NOT A GPU RESULT: this run used the simulated GPU."

# In seconds. A step that runs alone may take the total.
TOTAL_LIMIT = 520
STEP_LIMITS = {
    "gpu": 60,
    "conformance": 90,
    "training": 150,
    "headline": 180,
    "constants": 45,
    "rates": 150,
    "tests": TOTAL_LIMIT,
}
GRACE = 4

TRAINING = [f"tests/training/test_fit_{name}.py" for name in ("results", "unseen", "budget")]
TRAINING += ["tests/training/test_side_streams.py", "tests/training/test_gpu_memory.py"]
TRAINING += ["tests/training/test_pairings.py::test_with_the_habits_of_a_loop"]

PROBE = """
import platform, sys, torch
print(platform.platform(), "Python", platform.python_version(), "PyTorch", torch.__version__)
if not torch.cuda.is_available():
    sys.exit("PyTorch finds no GPU")
for device in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(device))
torch.ones(1, device="cuda").item()
"""


class StepError(Exception):
    """Why a step failed, in a line."""

    verdict = "FAIL"


class MissedTargetError(StepError):
    verdict = "MISS"


def end(process: subprocess.Popen[bytes]) -> None:
    """Ends a step and its children. Interrupted first, pytest still reports what it has run."""
    for how in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, how)
        # A process stuck in the driver outlives even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)


def comparable(answers: str) -> list[str]:
    return [line for line in answers.splitlines(keepends=True) if not line.startswith("info.")]


def environment(*left_out: str) -> dict[str, str]:
    variables = {
        **{k: v for k, v in os.environ.items() if not k.startswith(("MTIER_", *left_out))},
        "MTIER_BUILD_DIR": str(BUNDLE),
        "MTIER_LIB_PATH": str(BUNDLE / "lib" / "libmtier.so"),
        # Whatever other plug-ins the machine has would only cost time.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONUNBUFFERED": "1",
        # The machine's UCX modules may be of another version than the bundle's UCX.
        "UCX_MODULE_DIR": str(BUNDLE / "lib"),
    }
    prepend(variables, "PATH", BUNDLE / "bin")
    prepend(variables, "PYTHONPATH", BUNDLE / "python_client")
    prepend(variables, "PYTHONPATH", BUNDLE)
    return variables


def prepend(variables: dict[str, str], name: str, directory: Path) -> None:
    variables[name] = os.pathsep.join(filter(None, [str(directory), variables.get(name)]))


class Step:
    """Each method named in STEP_LIMITS returns a line about its success, or raises StepError."""

    def __init__(self, name: str, out: Path, limit: float, *, quick: bool) -> None:
        self._log = out / f"{name}.log"
        self._out = out
        self._limit = limit
        self._quick = quick or SIMULATED

    def gpu(self) -> str:
        return ", ".join(re.findall(r"name='(.*?)'", self._run([sys.executable, "-c", PROBE])))

    def conformance(self) -> str:
        program, path = str(BUNDLE / "bin" / "cuda_conformance"), self._out / "answers.txt"
        try:
            # It misuses the driver on purpose, which the simulated GPU would report.
            answers = self._run([program], results=path, left_out=("FAKE_CUDA_",))
        finally:
            differences = self._compare_answers(path.read_text(errors="replace"))
        if not SIMULATED and "info.device.name = Fake GPU" in answers:
            raise StepError("the fake driver answered. Take it off LD_LIBRARY_PATH")
        if differences:
            raise StepError(f"answers unlike the fake's: {differences}. See conformance.diff")
        return f"{len(comparable(answers))} answers, all as the fake's"

    def training(self) -> str:
        return self._pytest(*TRAINING)

    def headline(self) -> str:
        return self._bench("gpu-fit", "gpu-beyond", "gpu-training")

    def constants(self) -> str:
        return self._bench("gpu-constants")

    def rates(self) -> str:
        return self._bench("gpu")

    def tests(self) -> str:
        return self._pytest(
            "tests/training", "tests/python", *(f"--deselect={t}" for t in TRAINING)
        )

    def _pytest(self, *choice: str) -> str:
        pytest = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
        pytest += ["-m", "gpu", "--continue-on-collection-errors", "-v", "--timeout=120"]
        printed = self._run([*pytest, *choice], shown=r"::.* (FAILED|ERROR) ")
        totals = re.findall(r"^=+ (\d+ passed.*?) =+$", printed, re.MULTILINE)
        if not totals:
            raise StepError(f"every test was skipped. See {self._log.name}")
        return str(totals[-1])

    def _bench(self, *groups: str) -> str:
        path = self._log.with_suffix(".txt")
        command = [sys.executable, "-m", "bench", *groups, *["--quick"] * self._quick]
        figures = self._run(command, results=path, shown=".").splitlines()
        if not figures:
            raise StepError(f"it gave no figure. See {self._log.name}")
        if self._quick:
            return f"{len(figures)} figures, at sizes too small to quote or to judge"
        if missed := [line.strip().split("  ")[0] for line in figures if " MISSED" in line]:
            raise MissedTargetError("; ".join(missed))
        return f"{len(figures)} figures, and every target met"

    def _compare_answers(self, answers: str) -> int:
        """Saves and shows the diff, and returns how many questions it touches."""
        expected = comparable((BUNDLE / "tests/conformance/answers/fake.txt").read_text())
        given = comparable(answers)
        diff = "".join(difflib.unified_diff(expected, given, "the fake", "this driver", n=0))
        (self._out / "conformance.diff").write_text(diff)
        print(diff, end="", flush=True)
        return len({line.partition(" = ")[0] for line in set(expected) ^ set(given)})

    def _run(
        self,
        command: list[str],
        *,
        results: Path | None = None,
        shown: str | None = None,
        left_out: tuple[str, ...] = (),
    ) -> str:
        """Returns standard output, which goes to `results` if that is named. All else is logged."""
        with contextlib.ExitStack() as stack:
            errors = stack.enter_context(self._log.open("w"))
            output = stack.enter_context(results.open("w")) if results else errors
            process = subprocess.Popen(
                command,
                cwd=BUNDLE,
                env=environment(*left_out),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
            stack.callback(end, process)
            printed = self._follow(process, results or self._log, shown)
        if process.returncode != 0:
            lines = self._log.read_text(errors="replace").strip() or printed.strip()
            last = lines.rpartition("\n")[2].strip("= ")
            raise StepError(f"exit status {process.returncode}: {last}. See {self._log.name}")
        return printed

    def _follow(self, process: subprocess.Popen[bytes], path: Path, shown: str | None) -> str:
        """Waits for it, and meanwhile prints each line of `path` that matches `shown`."""
        deadline, seen = time.monotonic() + self._limit, 0
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(min(0.5, deadline - time.monotonic()))
            printed = path.read_text(errors="replace")
            lines = printed.split("\n")[:-1]
            for line in lines[seen:]:
                if shown and re.search(shown, line):
                    print(f"  {line}", flush=True)
            seen = len(lines)
            if process.returncode is not None:
                return printed
            if time.monotonic() >= deadline:
                raise StepError(f"stopped after {self._limit:.0f} s. See {self._log.name}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--all", action="store_true", help="every step, which is the default")
    choice.add_argument(
        "--only", action="append", choices=STEP_LIMITS, help="this step; it may be repeated"
    )
    parser.add_argument("--quick", action="store_true", help="run the benchmarks at a tiny size")
    parser.add_argument("out_dir", type=Path, nargs="?", default=Path("gpu-check-results"))
    arguments = parser.parse_args()
    try:
        arguments.out_dir.mkdir(parents=True, exist_ok=True)
        arguments.summary = (arguments.out_dir / "summary.txt").open("a" if arguments.only else "w")
    except OSError as error:
        parser.error(f"cannot write in {arguments.out_dir}: {error.strerror}. Name another")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    # Unwinding ends the step in progress, which has a session of its own.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def report(line: str) -> None:
        for file in (arguments.summary, sys.stdout):
            print(line, file=file, flush=True)

    chosen = [name for name in STEP_LIMITS if name in (arguments.only or STEP_LIMITS)]
    deadline, passed = time.monotonic() + TOTAL_LIMIT, True
    if SIMULATED:
        report(NOT_A_GPU)
    for name in chosen:
        start = time.monotonic()
        limit = min(deadline - start, TOTAL_LIMIT if len(chosen) == 1 else STEP_LIMITS[name])
        step = Step(name, arguments.out_dir.resolve(), limit, quick=arguments.quick)
        try:
            if limit <= 0:
                raise StepError(f"no time was left. Run it with --only {name}")
            verdict, detail = "PASS", getattr(step, name)()
        except (StepError, OSError) as error:
            verdict, detail, passed = getattr(error, "verdict", "FAIL"), str(error), False
        report(f"{verdict} {name} ({time.monotonic() - start:.0f} s): {detail}")
    report(("PASSED" if passed else "FAILED") + (f". {NOT_A_GPU}" if SIMULATED else ""))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
