"""Keeping what autograd saves for backward in a bank."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch

from mtier import _dtypes, _layout, _torch
from mtier._dtypes import StoredDtype
from mtier.bank_info import BankRef, memory_allocated, parse_size
from mtier.errors import MTierInvalidArgumentError
from mtier.training import _saved_objects, _storage
from mtier.training._activation import Activation, Settings
from mtier.training._passes import ForwardPass, History
from mtier.training._saved_objects import SavedObject
from mtier.training._storage import View
from mtier.training._util import require_recent_pytorch
from mtier.training.stats import TransferStats

Excluded = torch.nn.Module | torch.Tensor | Callable[[torch.Tensor], object]


class _Moved(NamedTuple):
    forward: ForwardPass
    activation: Activation
    view: View


class _Packed(NamedTuple):
    #: If it has moved, this shares its version counter and has none of its bytes.
    tensor: torch.Tensor
    version: int
    original: SavedObject | torch.Tensor
    moved: _Moved | None = None


@functools.lru_cache(maxsize=64)
def _history(*place: object) -> History:
    return History()


def _unpack(packed: _Packed) -> torch.Tensor:
    tensor, version, original, moved = packed
    _saved_objects.offer(original)
    if (now := _torch.version(tensor)) != version:
        # Hooks switch PyTorch's own check off. Programs look for its words.
        shape = moved.view.shape if moved else "no shape" if tensor.is_nested else tensor.shape
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of {tensor.dtype} and {shape} is at version {now}; expected "
            f"version {version} instead. To find the operation, run once with "
            "torch.autograd.set_detect_anomaly(True) and without mtier.offload_activations"
        )
    if moved is None:
        return tensor
    storage = moved.forward.use(moved.activation)
    if storage.nbytes() < moved.activation.size:
        raise RuntimeError("the storage of a tensor saved for backward has been shrunk")
    restored = tensor.detach()  # with the version counter, so a change in backward is noticed too
    restored.data = moved.view.on(storage)
    return restored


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
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack))
            self._exclusions.watch(undo)
            vars(self._entered).setdefault("undos", []).append(undo.pop_all())
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._entered.undos.pop().close()
        if kind is None and self._forward is not None:
            self._forward.end_block()

    def _pack(self, tensor: torch.Tensor) -> _Packed:
        version = _torch.version(tensor)
        if tensor.numel() * tensor.element_size() >= self._min_bytes:
            base = tensor if (viewed := _torch.base(tensor)) is None else viewed
            if not isinstance(base, torch.nn.Parameter) and (moved := self._move(tensor, base)):
                hollow = tensor.detach()
                hollow.data = _storage.nothing_like(tensor)
                exact = base.is_leaf or self._settings.dtype is None
                return _Packed(hollow, version, SavedObject(tensor, exact=exact), moved)
        if tensor.is_leaf:
            return _Packed(tensor, version, tensor)
        # A result that held itself would keep its graph alive for ever.
        return _Packed(tensor.detach(), version, SavedObject(tensor))

    def _move(self, tensor: torch.Tensor, base: torch.Tensor) -> _Moved | None:
        # What backward itself saves, as when it recomputes, is needed at once.
        if type(tensor) not in _layout.PLAIN_TYPES or _torch.backward_id() >= 0:
            return None
        storage = _storage.of(tensor)
        if (
            storage is None
            or storage.nbytes() < self._min_bytes
            or _storage.is_foreign(storage)
            or self._exclusions.cover(tensor)
        ):
            return None
        if (forward := self._forward) is None or not forward.is_open():
            forward = self._forward = ForwardPass(self._settings, self._history, self.stats)
        return _Moved(
            forward, forward.save(tensor, storage, computed=not base.is_leaf), View.of(tensor)
        )


def _resident(given: int | str) -> tuple[int, float]:
    if not (isinstance(given, str) and "%" in given):
        return parse_size(given), 0
    percent = re.fullmatch(r"\s*([0-9]{1,3}(?:\.[0-9]*)?)\s*%\s*", given)
    if percent is None or float(percent[1]) > 100:
        raise MTierInvalidArgumentError(
            f'resident_bytes is {given!r:.80}. Give a size, or "0%" to "100%"'
        )
    return 0, float(percent[1]) / 100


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
    settings = Settings(bank_id, dtype, window, *_resident(resident_bytes))
    least, exclusions = parse_size(min_bytes), _Exclusions(exclude)
    memory_allocated(bank_id)  # so that a wrong bank, or no daemon, is an error and not a warning
    # Each step makes this call anew, so the history is found by the caller's line.
    caller: Any = sys._getframe(1)
    place = caller.f_code.co_filename, caller.f_lineno, settings, least
    return ActivationOffloader(settings, least, exclusions, _history(*place))
