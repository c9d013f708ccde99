"""Taking any one wait out of libmtier or its kernels fails a test."""

import os
import subprocess

import pytest

from tests.harness import BUILD, ROOT
from tests.planting import build_with_bug

# The file, a piece of it, what takes its place, and the test that must then fail.
RACES = [
    (
        "engines/gpu_transfer.cc",
        "Api().StreamWaitEvent(Native(stream_), event_, 0)",
        "CUDA_SUCCESS",
        "ADeviceFenceFollowsEveryStream",
    ),
    (
        "engines/gpu_transfer.cc",
        "Api().StreamWaitEvent(Native(stream), event_, 0)",
        "CUDA_SUCCESS",
        "ATransferFollowsEachOfItsStreams",
    ),
    (
        "engines/cuda_engine.cc",
        "earlier->Precede({stream, batch.device})",
        "",
        "ATransferFollowsEachOfItsStreams",
    ),
    (
        "engines/cuda_engine.cc",
        "cuda::Api().StreamSynchronize(stream)",
        "",
        "ACopyWhoseEventCannotBeRecorded",
    ),
    ("engines/fences.cc", "transfer.Precede(stream)", "", "AStreamFollowsATransfer"),
    ("engines/fences.cc", "      Synchronize(device)", "", "ADeviceFenceFollowsEveryStream"),
    ("engines/fences.cc", "  Synchronize(stream.device)", "", "APoolsMemoryOutlastsAReplay"),
    (
        "engines/staging_buffer.cc",
        "gpu_.Submit(batch)->Finish()",
        "gpu_.Submit(batch)",
        "ATransferFollowsEachOfItsStreams",
    ),
    (
        "engines/cpu_engine.cc",
        "std::ranges::all_of(batch.after, &Transfer::Poll)",
        "true",
        "ATransferFollowsTheBlocks",
    ),
    ("engines/host_job.cc", "std::move(batch.after)", "{}", "ATransferFollowsTheBlocks"),
    ("engines/gpu_transfer.cc", "self->Query()", "true", "ACallbackComesOnceAtTheEnd"),
    (
        "arena/transfer_order.cc",
        "AddUnlessLast(batch.after, block.last)",
        "",
        "ATransferFollowsTheBlocks",
    ),
    ("session.cc", ".after = Fences(streams)", ".after = {}", "ATransferFollowsEachOfItsStreams"),
    ("session.cc", "Free(id, Fences(streams))", "Free(id, {})", "ABlockFreedAfterAStream"),
    ("session.cc", "session->arena_.Transfers()", "{}", "TransfersOutliveADisconnect"),
    (
        "allocator.cc",
        "streams.push_back({stream, streams.front().device})",
        "",
        "FreedMemoryIsNotGivenOutUnderQueuedKernels",
    ),
    (
        "segments/gpu_segment.cc",
        "Api().StreamSynchronize(stream)",
        "CUDA_SUCCESS",
        "ACopyBetweenPinnedMemoryAndAGpuBank",
    ),
    (
        "kernels/l2.cc",
        'Check(Api().StreamSynchronize(stream.get()), "clear the page to probe")',
        "",
        "L2Sides",
    ),
    (
        "kernels/l2.cc",
        'Check(Api().StreamSynchronize(stream.get()), "probe the L2 cache")',
        "",
        "L2Sides",
    ),
]


def test_each_is_still_in_the_code():
    for name, right, _, _ in RACES:
        assert (ROOT / "client" / name).read_text().count(right) == 1, (name, right)


def run(name, right, wrong, tests, directory):
    """The exit status of those tests with the bug in. They may fail, crash or hang."""
    bug = (f"client/{name}", right, wrong, directory)
    if name.startswith("kernels/"):
        program, preload = build_with_bug("bin/kernels_test", *bug), ""
    else:
        program, preload = BUILD / "bin/client_test", build_with_bug("lib/libmtier.so.0", *bug)
        for sibling in BUILD.glob("lib/libmtier_*.so*"):  # it looks for these beside itself
            (directory / sibling.name).symlink_to(sibling)
    chosen = ":".join(f"*{test}*" for test in tests)
    command = ["timeout", "--signal=KILL", "60s", program, f"--gtest_filter={chosen}"]
    variables = {**os.environ, "LD_PRELOAD": str(preload)}
    return subprocess.call([*command, "--gtest_fail_fast"], env=variables)


@pytest.mark.full
@pytest.mark.parametrize("race", [RACES[0], RACES[-1]], ids=["libmtier", "kernels"])
def test_with_no_bug_planted_they_pass(race, tmp_path):
    name, right, _, _ = race
    assert run(name, right, right, {each[-1] for each in RACES}, tmp_path) == 0


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "right", "wrong", "test"), RACES, ids=[f"{r[0]}:{r[1].strip()[:50]}" for r in RACES]
)
def test_it_is_caught(name, right, wrong, test, tmp_path):
    assert run(name, right, wrong, [test], tmp_path) != 0
