"""A batch job whose script is a recipe from the docs, and whose train.py the test writes."""

import json
import re
import tempfile
from pathlib import Path

from tests.harness import ROOT, until

SERVICE, FIT, RUN = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/slurm.md").read_text(), re.DOTALL)

# Tasks report in files, since a cancelled job's output is lost.
PRELUDE = """
import json, os, signal, sys, time, torch, mtier

def report(name, value=True):
    path = f"{name}.{os.environ['SLURM_PROCID']}"
    with open(f"new-{path}", "w") as file:
        json.dump(value, file)
    os.rename(file.name, path)

def wait_for(condition):
    while not condition():
        time.sleep(0.01)

def hold():
    while True:
        signal.pause()

def mebibytes(count):
    return torch.ones(count << 20, dtype=torch.uint8)

def fill(kept):
    tensor = mebibytes(8)
    try:
        while True:
            kept.append(mtier.offload(tensor))
    except mtier.MTierOutOfMemoryError as error:
        return str(error)
"""


class Job:
    def __init__(self, machine, recipe, program, *options, user="alice", tasks=1, variables=""):
        self._machine, self._user, self._tasks = machine, user, tasks
        self._place = Path(tempfile.mkdtemp(dir=machine.mnt))
        self._place.chmod(0o777)
        (self._place / "job.sh").write_text(f"#!/bin/sh\n{recipe}")
        (self._place / "train.py").write_text(PRELUDE + program)
        login = f"HOME=/home/{user} PYTHONPATH=/opt/site-packages:/mnt {variables}"
        sbatch = f"sbatch --parsable --output=output --ntasks={tasks} {' '.join(options)} job.sh"
        self.id = machine.run(f"cd {self._place.name}; {login} {sbatch}", user=user).strip()

    def reports(self, name):
        """Waits for each task's."""
        paths = [self._place / f"{name}.{task}" for task in range(self._tasks)]
        until(lambda: all(map(Path.exists, paths)) or self._has_ended(), name)
        assert all(map(Path.exists, paths)), self.output()
        return [json.loads(path.read_text()) for path in paths]

    def cancel(self, *options):
        self._machine.run(f"scancel {' '.join(options)} {self.id}", user=self._user)

    def run_out_of_time(self):
        self._machine.run(f"scontrol update JobId={self.id} EndTime=now+1")

    def end(self):
        """Waits for it, and returns its state and its exit code."""
        until(self._has_ended, "the job to end")
        shown = self._machine.run(f"scontrol show job {self.id}")
        return " ".join(re.findall(r"\b(?:JobState|ExitCode)=(\S+)", shown))

    def output(self):
        return (self._place / "output").read_text()

    def _has_ended(self):
        return not self._machine.run(f"squeue --noheader --jobs={self.id}")
