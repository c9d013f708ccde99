"""Taking any one wait or `record_stream` out of the Python client fails a test."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.harness import BUILD, ROOT, SIM_GPU

ORDERING = "python/test_cuda_ordering.py::test_"
SIDE_STREAMS = "training/test_side_streams.py::test_"
STREAMS = "training/test_streams.py::test_"

# The file, a piece of it, what takes its place, and the test that must then fail.
RACES = [
    (
        "_cuda.py",
        "tensor.record_stream(torch.cuda.current_stream(device))",
        "pass",
        ORDERING + "result_from_another_stream_is_safe_to_use_and_drop_on_the_current_one",
    ),
    (
        "_transfer.py",
        "tensor.record_stream(_cuda.stream_at(*carrier))",
        "pass",
        ORDERING + "source_may_be_dropped_and_allocated_over_at_once",
    ),
    (
        "_cuda.py",
        "return resizable() and",
        "return",
        ORDERING + "a_source_that_pytorch_did_not_allocate_is_held_until_it_is_copied",
    ),
    (
        "_transfer.py",
        "native.fence(copy.block.client, streams, None).wait()",
        "pass",
        ORDERING + "pinned_tensor_is_offloaded_after_the_copy_that_fills_it",
    ),
    (
        "_transfer.py",
        "transfer.precede(_cuda.raw_stream(device, _cuda.side_stream(device)))",
        "pass",
        "python/test_cuda.py::test_narrowing_and_other_destination_layouts",
    ),
    (
        "_pending.py",
        "streams = [_cuda.raw_stream(device, side)]",
        "streams = [_cuda.raw_stream(device)]",
        ORDERING + "narrow_copy_lives_until_it_has_been_widened",
    ),
    (
        "_transfer.py",
        "# these come last\n            transfer.wait()",
        "",
        ORDERING + "the_source_of_a_blocking_offload_may_be_written_at_once",
    ),
    (
        "remote.py",
        "block.record_stream(_cuda.raw_stream(own.device, own))",
        "pass",
        ORDERING + "view_is_not_reused_under_queued_kernels",
    ),
    (
        "remote.py",
        "and last.settle(math.inf)",
        "and False",
        ORDERING + "no_way_back_gives_stale_bytes",
    ),
    (
        "_source.py",
        "self.transfer.settle(math.inf)",
        "pass",
        "python/test_sources.py::test_a_source_may_be_resized",
    ),
    (
        "_in_use.py",
        "_let_go(_stepped(optimizer))",
        "pass",
        "python/test_sources.py::test_an_optimizer_that_bumps_no_version_waits_for_the_copy",
    ),
    (
        "_copy_on_write.py",
        "torch.cuda.current_stream(tensor.device).synchronize()",
        "pass",
        "python/test_cuda_shares.py::test_a_copy_that_one_stream_made_may_be_used_on_another",
    ),
    (
        "training/_transfers.py",
        "self.remote.wait()",
        "pass",
        STREAMS + "a_weight_is_not_loaded_over_one_that_kernels_still_read",
    ),
    (
        "training/_transfers.py",
        "self._copy.record_stream(stream)",
        "pass",
        SIDE_STREAMS + "a_streamed_weight_that_was_loaded_for_one_stream_may_be_used_on_another",
    ),
    *(
        ("training/_transfers.py", "stream=fence.stream", "stream=None", SIDE_STREAMS + test)
        for test in ("gradients_are_the_same", "an_optimizer_may_step_on_its_own_stream")
    ),
    (
        "training/_transfers.py",
        "  remote.wait()",
        "  pass",
        "training/test_optimizer.py::test_state_that_a_bank_refuses_stays_with_one_warning",
    ),
    (
        "training/_fence.py",
        "_storage.flat(storage).record_stream(fence.stream)",
        "pass",
        SIDE_STREAMS + "a_record_made_in_forward_holds_for_a_read_in_backward",
    ),
    (
        "training/_fence.py",
        "if _storage.holders(storage):",
        "if False:",
        SIDE_STREAMS + "a_record_made_in_forward_holds_for_what_is_kept_past_backward",
    ),
    (
        "training/_fence.py",
        "is not None or fence.wait()",
        "is not None or True",
        SIDE_STREAMS + "it_holds_under_other_settings[old-driver]",
    ),
    (
        "training/_passes.py",
        "(activation.computed and activation.on_cpu)",
        "activation.computed",
        SIDE_STREAMS + "a_result_that_is_read_after_the_block_and_dropped_is_not_reused",
    ),
    (
        "training/_unmovable.py",
        "Fence(device).wait()",
        "pass",
        SIDE_STREAMS + "weights_leave_after_every_stream_that_uses_them",
    ),
]


def test_each_is_still_in_the_code():
    for name, right, _, _ in RACES:
        assert (ROOT / "python_client/mtier" / name).read_text().count(right) == 1, (name, right)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "right", "wrong", "test"), RACES, ids=[f"{r[0]}:{r[1].strip()}" for r in RACES]
)
def test_it_is_caught(name, right, wrong, test, tmp_path):
    for part in ("python_client", "tests", "examples"):
        shutil.copytree(ROOT / part, tmp_path / part)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    path = tmp_path / "python_client/mtier" / name
    path.write_text(path.read_text().replace(right, wrong))
    command = [
        *SIM_GPU,
        "--link=10MB",
        "--",
        sys.executable,
        "-m",
        "pytest",
        "-xrfE",
        f"tests/{test}",
    ]
    ran = subprocess.run(
        command,
        cwd=tmp_path,
        env={**os.environ, "MTIER_BUILD_DIR": str(BUILD)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert re.search(r"(?m)^(FAILED|ERROR) tests/\S+::", ran.stdout), ran.stdout + ran.stderr
