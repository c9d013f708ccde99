"""What docs/slurm.md says, under a real Slurm."""

import json

import pytest

from tests.harness import MIB, until
from tests.slurm import cluster
from tests.slurm.job import FIT, RUN, SERVICE, Job

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("slurm")]

CONFIG = '[[bank]]\nkind = "host"\nsize = "2GiB"\nuser_quota = "1GiB"\n'
DONE = "COMPLETED 0:0"
CALLS_FIT = "mtier.fit(torch.nn.Linear(1, 1))\n"
# It needs the daemon after each signal, and only SIGKILL ends it. A time limit sends SIGTERM twice.
STUBBORN = """
kept = [mtier.offload(mebibytes(8))]
def save(number, _):
    name = signal.Signals(number).name
    mtier.publish(name, [mebibytes(8)], keep=name == "SIGTERM", replace=True)
    report(name)
signal.signal(signal.SIGUSR1, save)
signal.signal(signal.SIGTERM, save)
report("ready")
hold()
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with cluster.running(tmp_path_factory.mktemp("slurm")) as machine:
        machine.path("/etc/mtier/mtierd.toml").write_text(CONFIG)
        yield machine


@pytest.fixture
def node(machine):
    """With no service."""
    yield machine
    machine.run("scancel --partition=all")
    until(lambda: not machine.run("squeue --noheader"), "the jobs to end")
    machine.run("systemctl stop mtierd; rm -rf /tmp/mtier-*")


@pytest.fixture
def served(node):
    node.run("systemctl start mtierd")
    return node


def listing(node, verb):
    return json.loads(node.run(f"mtierctl {verb} --json"))


def private_daemons(node):
    return node.run("pgrep --list-full --uid alice,bob,outsider mtier || :").splitlines()


def files_left(node):
    return node.run("find /tmp /home -path '*mtier*' ! -path '*/.cache/mtier'").split()


def test_two_users_have_a_quota_each_beyond_mem_and_their_own_shares(served):
    program = """
mtier.publish(os.environ["SLURM_JOB_USER"], [mebibytes(1)])
refusal = fill(kept := [])
report("full", [refusal, [share.name for share in mtier.shares()]])
hold()
"""
    runtime = {"alice": "", "bob": "XDG_RUNTIME_DIR=/run/user/1002"}  # as on the login node
    jobs = {
        user: Job(served, SERVICE, program, "--mem=512M", user=user, variables=variables)
        for user, variables in runtime.items()
    }
    for user, job in jobs.items():
        [(refusal, shares)] = job.reports("full")
        assert "user_quota" in refusal
        assert shares == [user]
    held = {client["job"]: client["active_bytes"] for client in listing(served, "clients")}
    assert held.keys() == {job.id for job in jobs.values()}
    assert min(held.values()) > 900 * MIB

    # A user's next job has the same quota and shares, and not the other user's.
    program = """
report("refusal", fill([]))
mtier.attach("alice")
mtier.attach("bob/bob")
"""
    second = Job(served, SERVICE, program, variables="XDG_RUNTIME_DIR=/root")
    outsider = Job(served, SERVICE, "mtier.banks()", user="outsider")
    assert "user_quota" in second.reports("refusal")[0]
    assert second.end() == outsider.end() == "FAILED 1:0"
    assert 'mtier.attach("bob/bob")' in second.output()
    assert "usermod -aG mtier" in outsider.output()


@pytest.mark.parametrize(("size", "most"), [("50%", 2048 * MIB), ("100%", 4096 * MIB)])
def test_tasks_that_fill_their_banks_are_refused_and_not_killed(node, size, most):
    program = """
report("ready")
wait_for(lambda: all(os.path.exists(f"ready.{task}") for task in range(3)))
report("full", [fill(kept := []), mtier.banks()[0].capacity_bytes])
hold()
"""
    job = Job(node, RUN.replace("50%", size), program, "--mem=4G", tasks=3)
    refusals, sizes = zip(*job.reports("full"))
    assert sum(sizes) == pytest.approx(most, abs=MIB)
    assert all('bank "host"' in refusal for refusal in refusals)
    assert any("cgroup limit" in refusal for refusal in refusals) == (size == "100%")
    job.cancel()
    assert job.end().startswith("CANCELLED")
    assert "oom" not in job.output().lower()


def test_a_step_shares_a_daemon_that_overflows_and_no_other_job_meets_it(node):
    program = """
kept = [mtier.offload(mebibytes(8)) for _ in range(80)]
report("daemon", [mtier._client.current().boot_id, mtier.banks()[0].capacity_bytes])
hold()
"""
    together = "SLURM_KILL_BAD_EXIT=1"  # else a task that is killed would be waited for
    no_session = "XDG_RUNTIME_DIR=/run/user/1"
    jobs = [
        Job(node, FIT, program, tasks=2, variables=together),
        Job(node, SERVICE, CALLS_FIT + program, tasks=2, variables=f"{together} {no_session}"),
        Job(node, FIT, program, user="bob"),
    ]
    daemons = [{tuple(report) for report in job.reports("daemon")} for job in jobs]
    assert [len(each) for each in daemons] == [1, 1, 1]
    assert [size for _, size in set.union(*daemons)] == [256 * MIB] * 3


def test_a_job_that_needs_more_than_its_mem_is_fitted_to_it(node):
    program = """
layers = [each for _ in range(48) for each in (torch.nn.Linear(64, 64), torch.nn.ReLU())]
model = torch.nn.Sequential(*layers)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(2):
    model(torch.randn(1 << 16, 64)).sum().backward()
    optimizer.step()
"""
    jobs = [Job(node, recipe, program, "--mem=1536M", tasks=2) for recipe in (SERVICE, FIT)]
    assert jobs[0].end() != DONE
    assert "oom-kill" in jobs[0].output()
    assert jobs[1].end() == DONE, jobs[1].output()


@pytest.mark.parametrize(
    ("recipe", "program", "end"),
    [
        (RUN, "sys.exit(42)", "FAILED 42:0"),
        (FIT, "os.kill(os.getpid(), 9)", "FAILED 137:0"),
        (SERVICE, CALLS_FIT, DONE),
    ],
    ids=["run", "fit", "mtier.fit"],
)
def test_a_job_ends_with_its_programs_status_and_leaves_nothing(node, recipe, program, end):
    job = Job(node, recipe, program, tasks=2)
    assert job.end() == end, job.output()
    assert private_daemons(node) == files_left(node) == []


@pytest.mark.parametrize("state", ["CANCELLED", "TIMEOUT"])
def test_a_job_that_is_ended_can_save_first_and_leaves_only_kept_shares(node, state):
    on_disk = "spilled = mtier.offload(mebibytes(8), 'disk')"
    jobs = [Job(node, RUN, STUBBORN), Job(node, SERVICE, CALLS_FIT + on_disk + STUBBORN)]
    for job in jobs:
        job.reports("ready")
    node.run("systemctl start mtierd")
    jobs.append(Job(node, SERVICE, STUBBORN))
    for job in jobs:
        job.reports("ready")
        job.cancel("--signal=USR1")
        job.reports("SIGUSR1")
    assert [share["keep"] for share in listing(node, "shares")] == [False]

    for job in jobs:
        job.cancel() if state == "CANCELLED" else job.run_out_of_time()
    for job in jobs:
        assert job.end().startswith(state)
        job.reports("SIGTERM")
    until(lambda: listing(node, "banks")[0]["leased_bytes"] == 8 * MIB, "the leases to be freed")
    assert [share["name"] for share in listing(node, "shares")] == ["alice/SIGTERM"]
    assert listing(node, "clients") == private_daemons(node) == []
    assert node.run("find /home -type f -path '*mtier*'") == ""
    assert Job(node, RUN, "").end() == DONE
    assert files_left(node) == []


def test_a_private_daemon_outlasts_a_signal_that_slurm_sends_to_every_process(node):
    program = """
signals = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
report("ready")
wait_for(lambda: signals)
mtier.publish("checkpoint", [mebibytes(8)])
signal.signal(signal.SIGTERM, signal.SIG_IGN)
"""
    cluster.start_slurm(node, "linuxproc")
    try:
        for job in [Job(node, RUN, program), Job(node, SERVICE, CALLS_FIT + program)]:
            job.reports("ready")
            job.cancel("--signal=TERM")
            assert job.end() == DONE, job.output()
    finally:
        cluster.start_slurm(node)
