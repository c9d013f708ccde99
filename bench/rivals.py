"""A round trip through other ways of keeping a tensor outside the process's own memory."""

from __future__ import annotations

import contextlib
import importlib
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch

#: Stores the first uint8 tensor, copies it back to the second, and frees it.
RoundTrip = Callable[[torch.Tensor, torch.Tensor], None]


def _through(buffer: Any, source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(torch.frombuffer(buffer, dtype=torch.uint8).copy_(source))


def shared_memory(source: torch.Tensor, target: torch.Tensor) -> None:
    storage = torch.UntypedStorage._new_shared(source.numel())  # type: ignore[no-untyped-call]
    target.copy_(torch.empty(0, dtype=torch.uint8).set_(storage).copy_(source))


@contextlib.contextmanager
def _plasma(capacity: int) -> Iterator[RoundTrip]:
    plasma = importlib.import_module("pyarrow.plasma")
    with plasma.start_plasma_store(capacity) as (socket, _):
        client = plasma.connect(socket)

        def round_trip(source: torch.Tensor, target: torch.Tensor) -> None:
            name = plasma.ObjectID.from_random()
            buffer = client.create(name, source.numel())
            _through(buffer, source, target)
            client.seal(name)
            del buffer
            client.delete([name])

        yield round_trip


@contextlib.contextmanager
def _vineyard(capacity: int) -> Iterator[RoundTrip]:
    vineyard = importlib.import_module("vineyard")
    program = importlib.import_module("vineyard.deploy.utils").find_vineyardd_path()
    if program is None:
        raise ImportError("vineyardd")
    with tempfile.TemporaryDirectory() as directory:
        socket = f"{directory}/socket"
        flags = [f"--socket={socket}", f"--size={capacity}", "--meta=local", "--norpc"]
        with subprocess.Popen([program, *flags], stderr=subprocess.DEVNULL) as server:
            try:
                client = vineyard.connect(socket)

                def round_trip(source: torch.Tensor, target: torch.Tensor) -> None:
                    builder = client.create_blob(source.numel())
                    _through(builder, source, target)
                    client.delete(builder.seal(client).id)

                yield round_trip
            finally:
                server.kill()


@contextlib.contextmanager
def installed(capacity: int) -> Iterator[dict[str, RoundTrip]]:
    """PyTorch's shared memory, and each store that is installed, running."""
    rivals: dict[str, RoundTrip] = {"PyTorch shared memory": shared_memory}
    with contextlib.ExitStack() as running:
        for name, start in (("Plasma", _plasma), ("Vineyard", _vineyard)):
            with contextlib.suppress(ImportError):
                rivals[name] = running.enter_context(start(capacity))
        yield rivals
