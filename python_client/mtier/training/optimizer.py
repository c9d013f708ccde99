"""An optimizer whose state lives in a bank."""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from mtier import _graphs, _torch
from mtier.bank_info import BankRef, memory_allocated, parse_size
from mtier.errors import MTierError, MTierInvalidArgumentError
from mtier.training import _memory, _parked_guards, _whole_step
from mtier.training._buckets import Bucket, step_each
from mtier.training._optimizer_classes import is_known, is_patched, with_wrapped, without_hooks
from mtier.training._optimizer_state import (
    ParameterState,
    SavedState,
    State,
    StateLoader,
    storages_of,
)
from mtier.training._pager import Pager
from mtier.training._storage import bytes_of
from mtier.training._transfers import fit_ahead, start_loading
from mtier.training._util import in_buckets, overriding, require_recent_pytorch

# Three buckets are resident at once.
_BUCKETS = 32
_LEAST_BUCKET = 64 << 10
_LARGEST_BUCKET = 128 << 20

# GradScaler sets these for the step of a fused optimizer.
_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")


def _check(optimizer: object) -> None:
    if isinstance(optimizer, OffloadOptimizer) or not isinstance(optimizer, Optimizer):
        raise MTierInvalidArgumentError(
            f"the optimizer is a {type(optimizer).__name__}. Give a plain torch.optim.Optimizer"
        )
    if any(isinstance(each.state, State) for each in with_wrapped(optimizer)):
        raise MTierInvalidArgumentError("this optimizer is offloaded already. Use that wrapper")
    _parked_guards.check_unparked(p for group in optimizer.param_groups for p in group["params"])
    masters = getattr(optimizer, "param_groups_master", ())
    if any(master is not None for group in masters for master in group["params"]):
        raise MTierInvalidArgumentError(
            f"{type(optimizer).__name__} gives native code all of its state at once, with master "
            "weights that it finds by their place in a group. Use master_weights=False, or an "
            "optimizer that keeps them in its state"
        )


def _where_capturable(optimizer: Optimizer) -> Iterator[torch.device]:
    """The devices of the state that a CUDA graph may be stepping."""
    for group in optimizer.param_groups:
        if group.get("capturable", True):
            yield from (p.device for p in group["params"] if optimizer.state.get(p))


class OffloadOptimizer(Optimizer):
    """Steps as the optimizer that it wraps does, bit for bit, with the state in a bank.

        optimizer = mtier.OffloadOptimizer(torch.optim.AdamW(model.parameters()))

    PyTorch's own optimizers step a bucket of parameters at a time, while the next bucket's state
    loads. Any other steps once, and its state is loaded as it is touched. What a bank will not take
    stays, with a warning.

    Args:
        optimizer: Its groups, defaults, state and hooks are shared with this.
        bank_id: As for `offload`.
        bucket_bytes: Of the parameters that step together. By default a 32nd of them all, up to
            128 MiB.
        per_parameter: It treats each parameter alone, so it too may step in buckets, which is
            faster.
        unrelated_graphs: As for `park`, if the optimizer has state already.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        bank_id: BankRef = None,
        *,
        bucket_bytes: int | str | None = None,
        per_parameter: bool = False,
        unrelated_graphs: bool = False,
    ) -> None:
        require_recent_pytorch("OffloadOptimizer")
        _check(optimizer)
        if not unrelated_graphs:
            _graphs.check_none_on(_where_capturable(optimizer))
        self._bucket_bytes = None if bucket_bytes is None else parse_size(bucket_bytes)
        memory_allocated(bank_id)  # so that a wrong bank, or no daemon, is an error now
        self._per_parameter = per_parameter
        self._pager = Pager(bank_id, "some of the optimizer's state stays resident")
        self._loader = StateLoader(self._pager)
        self.stats = self._pager.stats
        #: The one that it wraps.
        self.optimizer = optimizer
        self._page_out()
        _memory.trim_heap()

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A scheduler replaces `step`, and means this one's.
        inner = vars(self).get("optimizer")
        shared = name in _SCALER_ATTRIBUTES or (
            inner is not None and name != "step" and name in vars(inner)
        )
        object.__setattr__(self.optimizer if shared else self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self.optimizer if name in _SCALER_ATTRIBUTES else self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """The wrapped optimizer is saved with plain dicts and tensors, and wrapped again."""
        return _rewrap, (self.optimizer, self._pager.bank, self._bucket_bytes, self._per_parameter)

    def __repr__(self) -> str:
        return f"OffloadOptimizer({self.optimizer!r})"

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """As the wrapped optimizer's."""
        self.optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As the wrapped optimizer's."""
        self.optimizer.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """As the wrapped optimizer's. If it raises, some parameters may have stepped."""
        inner, args = self.optimizer, () if closure is None else (closure,)
        _torch.note_stepped(inner)
        self._pager.start_step()
        self._pager.window = self._bucket_size()
        try:
            if self._steps_in_buckets():
                step = functools.partial(self._step_buckets, without_hooks(type(inner).step))
                return Optimizer.profile_hook_step(step)(inner, *args, **options)
            wrapped = with_wrapped(inner)
            with _whole_step.stepping(_whole_step.Step(self._pager, wrapped, self._step_buckets)):
                return inner.step(*args, **options)
        finally:
            self._page_out()
            if any(p.is_cpu for group in self.param_groups for p in group["params"]):
                _memory.trim_heap()  # or the step's temporaries would stay resident

    def _steps_in_buckets(self) -> bool:
        inner = self.optimizer
        alone = self._per_parameter or is_known(type(inner))
        return alone and not is_patched(inner) and len(with_wrapped(inner)) == 1

    def _step_buckets(
        self,
        step: Callable[..., Any],
        inner: Optimizer,
        closure: Callable[[], Any] | None = None,
        **options: Any,
    ) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with overriding(self._loader, paused=True):
            step_each(inner, self._loaded_buckets(inner), lambda: step(inner, **options))
        return loss

    def _loaded_buckets(self, inner: Optimizer) -> Iterator[Bucket]:
        """Yields each bucket while its state is in memory, and the next one's is loading."""
        places = (
            ((number, place, parameter), 0 if parameter.grad is None else bytes_of(parameter))
            for number, group in enumerate(inner.param_groups)
            for place, parameter in enumerate(group["params"])
        )
        buckets: list[Bucket] = in_buckets(places, self._pager.window)
        for index, (bucket, following) in enumerate(zip(buckets, [*buckets[1:], []])):
            now, later = (
                list(self._state(inner).of(p for _, _, p in each if p.grad is not None))
                for each in (bucket, following)
            )
            try:
                with self._pager.lock:
                    start_loading(storages_of(now))
                    start_loading(fit_ahead(storages_of(later)))
                self._loader.page_in(now)
            except MTierError as error:
                done = sum(map(len, buckets[:index]))
                raise type(error)(f"{error}. The first {done} parameters have stepped") from None
            yield bucket
            self._loader.page_out(self._state(inner).of(p for _, _, p in bucket))
            self._pager.trim()

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, it refers to the live state. That stays in the bank while it is saved."""
        self._page_out()
        with overriding(self._loader, paused=True):
            packed = self.optimizer.state_dict()
        _link_states(packed)
        return packed

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """As the wrapped optimizer's. The tensors are copied straight to the bank."""
        packed = {**state_dict, **self._paged_state(state_dict)}
        try:
            with overriding(self._loader, paused=True), overriding(self._pager, pages_results=True):
                return self.optimizer.load_state_dict(packed, *args, **kwargs)
        finally:
            del packed  # or what was converted would be stored twice
            self._page_out()

    def _paged_state(self, packed: dict[str, Any]) -> dict[str, Any]:
        """A paged "state" item, on the parameters' devices. Empty unless it has PyTorch's form."""
        if not isinstance(saved := packed.get("state"), Mapping):
            return {}
        numbers = (key for group in packed.get("param_groups", ()) for key in group["params"])
        devices = dict(zip(numbers, (p.device for g in self.param_groups for p in g["params"])))
        return {
            "state": {
                key: self._loader.page_saved(own, devices[key]) if key in devices else own
                for key, own in saved.items()
            }
        }

    def _bucket_size(self) -> int:
        if self._bucket_bytes is not None:
            return self._bucket_bytes
        total = sum(bytes_of(p) for g in self.param_groups for p in g["params"] if p.requires_grad)
        return min(max(total // _BUCKETS, _LEAST_BUCKET), _LARGEST_BUCKET)

    def _states(self) -> list[State]:
        """Those of it and all that it wraps. It replaces the plain dicts that a load leaves."""
        owners = [each for each in with_wrapped(self.optimizer) if "state" in vars(each)]
        states: dict[int, State] = {}
        for owner, own in [(owner, owner.state) for owner in owners]:
            if id(own) not in states:
                states[id(own)] = own if isinstance(own, State) else State(self._loader, own)
            owner.state = states[id(own)]
        return list(states.values())

    def _state(self, owner: Optimizer) -> State:
        if not isinstance(owner.state, State):
            self._states()
        return typing.cast(State, owner.state)

    def _page_out(self) -> None:
        self._pager.window = self._bucket_size()
        self._loader.page_out(own for state in self._states() for own in state.of(state))
        self._pager.flush()


def _link_states(packed: dict[Any, Any]) -> None:
    """Makes a SavedState of each parameter's state, wherever in a state_dict it is."""
    for key, value in packed.items():
        if isinstance(value, ParameterState):
            packed[key] = SavedState(value)
        elif type(value) is dict:
            _link_states(value)


def _rewrap(
    optimizer: Optimizer, bank: BankRef, bucket_bytes: int | None, per_parameter: bool
) -> OffloadOptimizer:
    return OffloadOptimizer(optimizer, bank, bucket_bytes=bucket_bytes, per_parameter=per_parameter)
