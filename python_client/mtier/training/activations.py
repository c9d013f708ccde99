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
from typing import Any

import torch

from mtier import _dtypes, _layout, _torch
from mtier._dtypes import StoredDtype
from mtier.bank_info import BankRef, memory_allocated, parse_size
from mtier.errors import MTierInvalidArgumentError
from mtier.training import _originals, _storage
from mtier.training._originals import Original
from mtier.training._outbox import Settings
from mtier.training._saved import Activation
from mtier.training._tape import History, Tape
from mtier.training.stats import TransferStats

Excluded = torch.nn.Module | torch.Tensor | Callable[[torch.Tensor], object]


def refuse_changed(dtype: torch.dtype, shape: object, now: int, then: int) -> RuntimeError:
    """Hooks switch PyTorch's own check off. Programs look for its words."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of {dtype} and {shape} is at version {now}; expected version {then} "
        "instead. To find the operation, run once with torch.autograd.set_detect_anomaly(True) and "
        "without mtier.offload_activations"
    )


class SavedView:
    """One saved tensor over an Activation."""

    __slots__ = ("_activation", "_bits", "_place", "_tape", "_version", "_witness")

    def __init__(self, tensor: torch.Tensor, activation: Activation, tape: Tape) -> None:
        self._activation = activation
        self._tape = tape
        self._place = tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()
        self._bits = tensor.is_conj(), tensor.is_neg()
        self._version = _torch.version(tensor)
        # It shares the tensor's version counter, and none of its bytes.
        self._witness = tensor.detach()
        self._witness.data = _storage.nothing_like(tensor)

    def restore(self) -> torch.Tensor:
        dtype, offset, shape, strides = self._place
        if _torch.version(self._witness) != self._version:
            raise refuse_changed(dtype, shape, _torch.version(self._witness), self._version)
        storage = self._tape.use(self._activation)
        if storage.nbytes() < self._activation.size:
            raise RuntimeError("the storage of a tensor saved for backward has been shrunk")
        tensor = _storage.view(storage, dtype, offset, shape, strides)
        _torch.set_conj(tensor, self._bits[0])
        _torch.set_neg(tensor, self._bits[1])
        # With the original's version counter, so that a change in backward is noticed too.
        restored = self._witness.detach()
        restored.data = tensor
        return restored


#: A tensor that has moved, or one that stays with its version; and the object that was saved.
_Packed = tuple[SavedView | tuple[torch.Tensor, int], Original | torch.Tensor]


@functools.lru_cache(maxsize=64)
def _history(*place: object) -> History:
    return History()


def _unpack(packed: _Packed) -> torch.Tensor:
    saved, original = packed
    _originals.offer(original)
    if type(saved) is SavedView:
        return saved.restore()
    tensor, version = saved  # type: ignore[misc]
    if _torch.version(tensor) != version:
        shape = "no shape" if tensor.is_nested else tensor.shape
        raise refuse_changed(tensor.dtype, shape, _torch.version(tensor), version)
    return tensor


class _Exclusions:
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

    def cover(self, tensor: torch.Tensor, storage: _storage.Storage) -> bool:
        owns = map(_storage.of, self._tensors)
        return (
            self._is_inside()
            or any(
                own is not None and _torch.storage_key(own) == _torch.storage_key(storage)
                for own in owns
            )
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
        self._tape: Tape | None = None
        self._entered = threading.local()

    def __enter__(self) -> ActivationOffloader:  # noqa: PYI034 (Self needs Python 3.11)
        _originals.wrap_pytorch()
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack))
            self._exclusions.watch(undo)
            vars(self._entered).setdefault("undos", []).append(undo.pop_all())
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._entered.undos.pop().close()
        if kind is None and self._tape is not None:
            self._tape.end_forward()

    def _pack(self, tensor: torch.Tensor) -> _Packed:
        if tensor.numel() * tensor.element_size() >= self._min_bytes:
            base = tensor if (viewed := _torch.base(tensor)) is None else viewed
            if not isinstance(base, torch.nn.Parameter) and (saved := self._move(tensor, base)):
                return saved, Original(tensor, exact=base.is_leaf or self._settings.dtype is None)
        if tensor.is_leaf:
            return (tensor, _torch.version(tensor)), tensor
        # A result that held itself would keep its graph alive for ever.
        return (tensor.detach(), _torch.version(tensor)), Original(tensor)

    def _move(self, tensor: torch.Tensor, base: torch.Tensor) -> SavedView | None:
        # What backward itself saves, as when it recomputes, is needed at once.
        if type(tensor) not in _layout.PLAIN_TYPES or _torch.backward_id() >= 0:
            return None
        storage = _storage.of(tensor)
        if (
            storage is None
            or storage.nbytes() < self._min_bytes
            or _storage.is_foreign(storage)
            or self._exclusions.cover(tensor, storage)
        ):
            return None
        tape = self._tape
        if tape is None or not tape.is_open():
            tape = self._tape = Tape(self._settings, self._history, self.stats)
        return SavedView(tensor, tape.add(tensor, storage, computed=not base.is_leaf), tape)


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
        resident_bytes: So much of what backward needs first stays: a size, or a percentage.
        in_flight_bytes: The most that is on its way out, and that is loaded ahead of backward.
        exclude: What stays: all that a module saves, a tensor and its views, tensors for which a
            function is true, or a list of those.
        dtype: Store floating tensors in this narrower type, or as `mtier.scaled_fp8`. That does
            change the gradients.
    """
    _storage.require_recent_pytorch("offload_activations")
    _dtypes.narrowed(torch.float64, dtype)
    window = parse_size(in_flight_bytes)
    settings = Settings(bank_id, dtype, window, *_resident(resident_bytes))
    least, exclusions = parse_size(min_bytes), _Exclusions(exclude)
    memory_allocated(bank_id)  # so that a wrong bank, or no daemon, is an error and not a warning
    # The call is made anew for each step, so what backward did is remembered by where it stands.
    caller: Any = sys._getframe(1)
    place = caller.f_code.co_filename, caller.f_lineno, settings, least
    return ActivationOffloader(settings, least, exclusions, _history(*place))
