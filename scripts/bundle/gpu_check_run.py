#!/usr/bin/env python3
"""Tests and measures mtier's CUDA paths on this machine, in at most nine minutes."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
NOT_A_GPU = "NOT A GPU RESULT: this run used the fake CUDA driver."

# In seconds. The benchmarks come last, and get what the other steps leave of the total.
TOTAL_LIMIT = 520
PROBE_LIMIT = 60
CONFORMANCE_LIMIT = 90
TESTS_LIMIT = 320
GRACE = 4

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


def environment(fake: bool) -> dict[str, str]:
    variables = {
        **{k: v for k, v in os.environ.items() if not k.startswith(("MTIER_", "FAKE_CUDA_"))},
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
    variables["MTIER_TEST_FAKE_CUDA"] = str(int(fake))
    if fake:
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    return variables


def prepend(variables: dict[str, str], name: str, directory: Path) -> None:
    variables[name] = os.pathsep.join(filter(None, [str(directory), variables.get(name)]))


class Steps:
    """Each step returns a line about its success, or raises StepError."""

    def __init__(self, out: Path, *, fake: bool, quick: bool) -> None:
        self._out = out
        self._fake = fake
        self._quick = quick or fake
        self._deadline = time.monotonic() + TOTAL_LIMIT

    def gpu(self) -> str:
        self._run([sys.executable, "-c", PROBE], PROBE_LIMIT, log="gpu.log")
        return ", ".join(re.findall(r"name='(.*?)'", self._read("gpu.log")))

    def conformance(self) -> str:
        variables = environment(self._fake)
        if self._fake:
            prepend(variables, "LD_LIBRARY_PATH", BUNDLE / "fake_cuda")
        try:
            self._run(
                [str(BUNDLE / "bin" / "cuda_conformance")],
                CONFORMANCE_LIMIT,
                log="conformance.log",
                results="answers.txt",
                variables=variables,
            )
        finally:
            differences = self._compare_answers()
        answers = self._read("answers.txt")
        if not self._fake and "info.device.name = Fake GPU" in answers:
            raise StepError("the fake driver answered. Take it off LD_LIBRARY_PATH")
        if differences:
            raise StepError(f"answers unlike the fake's: {differences}. See conformance.diff")
        return f"{len(comparable(answers))} answers, all as the fake's"

    def tests(self) -> str:
        pytest = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
        choice = ["tests/python", "tests/training", "-m", "gpu", "--continue-on-collection-errors"]
        self._run([*pytest, *choice, "-v", "--timeout=120"], TESTS_LIMIT, log="pytest.log")
        totals = re.findall(r"^=+ (\d+ passed.*?) =+$", self._read("pytest.log"), re.MULTILINE)
        if not totals:
            raise StepError("every test was skipped. See pytest.log")
        return str(totals[-1])

    def bench(self) -> str:
        mode = "--quick" if self._quick else "--gpu"
        command = [sys.executable, "-m", "bench", mode, "--json"]
        self._run(command, TOTAL_LIMIT, log="bench.log", results="bench.json")
        try:
            json.loads(self._read("bench.json"))
        except ValueError as error:
            raise StepError(f"bench.json is not JSON: {error}") from None
        return "bench.json" + (", at sizes too small to quote" if self._quick else "")

    def _read(self, name: str) -> str:
        return (self._out / name).read_text(errors="replace")

    def _compare_answers(self) -> int:
        """Saves and shows the diff, and returns how many questions it touches."""
        expected = comparable((BUNDLE / "tests/conformance/answers/fake.txt").read_text())
        given = comparable(self._read("answers.txt"))
        diff = "".join(difflib.unified_diff(expected, given, "the fake", "this driver", n=0))
        (self._out / "conformance.diff").write_text(diff)
        print(diff, end="", flush=True)
        return len({line.partition(" = ")[0] for line in set(expected) ^ set(given)})

    def _run(
        self,
        command: list[str],
        limit: float,
        *,
        log: str,
        results: str | None = None,
        variables: dict[str, str] | None = None,
    ) -> None:
        """Standard output goes to `results` if that is named, and all else to `log`."""
        limit = max(0, min(limit, self._deadline - time.monotonic()))
        with contextlib.ExitStack() as stack:
            errors = stack.enter_context((self._out / log).open("w"))
            output = stack.enter_context((self._out / results).open("w")) if results else errors
            if self._fake:
                print(NOT_A_GPU, file=errors, flush=True)
            process = subprocess.Popen(
                command,
                cwd=BUNDLE,
                env=variables or environment(self._fake),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
            stack.callback(end, process)
            try:
                status = process.wait(limit)
            except subprocess.TimeoutExpired:
                raise StepError(f"stopped after {limit:.0f} s. See {log}") from None
        if status != 0:
            lines = self._read(log).strip() or (self._read(results).strip() if results else "")
            last = lines.rpartition("\n")[2].strip("= ")
            raise StepError(f"exit status {status}: {last}. See {log}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fake", action="store_true", help="use the fake driver, not a GPU")
    parser.add_argument("--quick", action="store_true", help="run the benchmarks at a tiny size")
    parser.add_argument("out_dir", type=Path, nargs="?", default=Path("gpu-check-results"))
    arguments = parser.parse_args()
    out: Path = arguments.out_dir.resolve()
    try:
        out.mkdir(parents=True, exist_ok=True)
        summary = (out / "summary.txt").open("w")
    except OSError as error:
        parser.error(f"cannot write in {out}: {error.strerror}. Name another directory")
    # Unwinding ends the step in progress, which has a session of its own.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def report(line: str) -> None:
        for file in (summary, sys.stdout):
            print(line, file=file, flush=True)

    steps = Steps(out, fake=arguments.fake, quick=arguments.quick)
    chosen = [steps.conformance, steps.tests, steps.bench]
    passed = True
    with summary:
        if arguments.fake:
            report(NOT_A_GPU)
        else:
            chosen.insert(0, steps.gpu)
        for step in chosen:
            start = time.monotonic()
            try:
                verdict, detail = "PASS", step()
            except (StepError, OSError) as error:
                verdict, detail, passed = "FAIL", str(error), False
            report(f"{verdict} {step.__name__} ({time.monotonic() - start:.0f} s): {detail}")
        report(("PASSED" if passed else "FAILED") + (f". {NOT_A_GPU}" if arguments.fake else ""))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
