"""Keeping what autograd saves for backward in a bank."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

from mtier import _dtypes, _torch
from mtier._dtypes import StoredDtype
from mtier.bank_info import BankRef, memory_allocated, parse_size
from mtier.errors import MTierInvalidArgumentError
from mtier.training import _saved_objects, _storage
from mtier.training._activation import Settings
from mtier.training._passes import ForwardPass, History
from mtier.training._saved_objects import SavedObject
from mtier.training._saved_tensor import SavedTensor, base_of, movable_storage, unpack
from mtier.training._util import require_recent_pytorch, size_or_part
from mtier.training.stats import TransferStats

Excluded = torch.nn.Module | torch.Tensor | Callable[[torch.Tensor], object]


@functools.lru_cache(maxsize=64)
def _history(*place: object) -> History:
    return History()


class _Exclusions:
    """What `exclude=` names."""

    def __init__(self, given: Excluded | Iterable[Excluded] | None) -> None:
        self._modules: list[torch.nn.Module] = []
        self._tensors: list[torch.Tensor] = []
        self._tests: list[Callable[[torch.Tensor], object]] = []
        self._thread = threading.local()
        for item in given if isinstance(given, (list, tuple, set)) else [given]:
            if isinstance(item, torch.nn.Module):
                self._modules += item if isinstance(item, torch.nn.ModuleList) else [item]
            elif isinstance(item, torch.Tensor):
                self._tensors.append(item)
            elif callable(item) and not isinstance(item, type):
                self._tests.append(item)
            elif item is not None:
                raise MTierInvalidArgumentError(
                    f"exclude holds {item!r:.80}. Give a module, a tensor, a function of a tensor, "
                    "or a list of those"
                )

    def watch(self, undo: contextlib.ExitStack) -> None:
        undo.callback(self._is_inside)  # which lets go of the calls that have raised
        for module in self._modules:
            undo.enter_context(module.register_forward_pre_hook(self._enter))
            undo.enter_context(module.register_forward_hook(self._leave))

    def _calls(self) -> set[FrameType]:
        """This thread's calls of the modules. No hook tells of the end of one that raises."""
        calls: set[FrameType] = vars(self._thread).setdefault("calls", set())
        return calls

    def _enter(self, *_: object) -> None:
        self._calls().add(sys._getframe(1))

    def _leave(self, *_: object) -> None:
        self._calls().discard(sys._getframe(1))

    def _is_inside(self) -> bool:
        if calls := self._calls():
            calls.intersection_update(frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        return bool(calls)

    def cover(self, tensor: torch.Tensor) -> bool:
        return (
            self._is_inside()
            or any(_storage.key_of(own) == _storage.key_of(tensor) for own in self._tensors)
            or any(test(tensor) for test in self._tests)
        )


class ActivationOffloader:
    """What `offload_activations` returns. It may be entered any number of times."""

    def __init__(
        self, settings: Settings, min_bytes: int, exclusions: _Exclusions, history: History
    ) -> None:
        #: For every pass that it has been entered for, backward included.
        self.stats = TransferStats()
        self._settings = settings
        self._min_bytes = max(min_bytes, 1)
        self._exclusions = exclusions
        self._history = history
        self._forward: ForwardPass | None = None
        self._entered = threading.local()

    def __enter__(self) -> ActivationOffloader:  # noqa: PYI034 (Self needs Python 3.11)
        _saved_objects.wrap_pytorch()
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, unpack))
            self._exclusions.watch(undo)
            vars(self._entered).setdefault("undos", []).append(undo.pop_all())
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._entered.undos.pop().close()
        if kind is None and self._forward is not None:
            self._forward.end_block()

    def _pack(self, tensor: torch.Tensor) -> SavedTensor:
        saved = SavedTensor(tensor)
        if tensor.numel() * tensor.element_size() < self._min_bytes:
            return saved
        # What backward itself saves, as when it recomputes, is needed at once.
        if (
            (storage := movable_storage(tensor)) is None
            or _torch.backward_id() >= 0
            or storage.nbytes() < self._min_bytes
            or self._exclusions.cover(tensor)
        ):
            return saved
        if (forward := self._forward) is None or not forward.is_open():
            forward = self._forward = ForwardPass(self._settings, self._history, self.stats)
        computed = not base_of(tensor).is_leaf
        activation = forward.save(tensor, storage, computed=computed)
        if computed and self._settings.dtype is not None:
            saved.original = SavedObject(tensor, exact=False)
        saved.let_go(functools.partial(forward.use, activation))
        return saved


def offload_activations(
    bank_id: BankRef = None,
    *,
    min_bytes: int | str = 64 << 10,
    resident_bytes: int | str = "12.5%",
    in_flight_bytes: int | str = 256 << 20,
    exclude: Excluded | Iterable[Excluded] | None = None,
    dtype: StoredDtype | None = None,
) -> ActivationOffloader:
    """A context for a forward pass, whose saved tensors wait in a bank until backward needs them.

        with mtier.offload_activations():
            loss = model(batch)
        loss.backward()

    The gradients are the same, bit for bit. What a bank will not take stays, with a warning.

    Args:
        bank_id: As for `offload`.
        min_bytes: Smaller tensors stay.
        resident_bytes: How much stays in memory, as a size or a percentage of all that is saved.
            What backward will need first is what stays.
        in_flight_bytes: The most that is on its way out, and that is loaded ahead of backward.
        exclude: What stays: all that a module saves, a tensor and its views, tensors for which a
            function is true, or a list of those.
        dtype: Store floating tensors in this narrower type, or as `mtier.scaled_fp8`. That does
            change the gradients.
    """
    require_recent_pytorch("offload_activations")
    _dtypes.narrowed(torch.float64, dtype)
    window = parse_size(in_flight_bytes)
    settings = Settings(bank_id, dtype, window, *size_or_part(resident_bytes, "resident_bytes"))
    least, exclusions = parse_size(min_bytes), _Exclusions(exclude)
    memory_allocated(bank_id)  # so that a wrong bank, or no daemon, is an error and not a warning
    # Each step makes this call anew, so the history is found by the caller's line.
    caller: Any = sys._getframe(1)
    place = caller.f_code.co_filename, caller.f_lineno, settings, least
    return ActivationOffloader(settings, least, exclusions, _history(*place))
