"""An optimizer whose state lives in a bank."""

from __future__ import annotations

import collections
import contextlib
import functools
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from mtier import _graphs, _torch
from mtier.bank_info import BankRef, memory_allocated, parse_size
from mtier.errors import MTierError, MTierInvalidArgumentError
from mtier.training import _guards, _known, _pages, _storage, _whole
from mtier.training._buckets import Bucket, Counters, Groups, in_buckets
from mtier.training._pager import Pager
from mtier.training._state import Lender, ParameterState, SavedState, State, storages_of
from mtier.training._storage import bytes_of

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
    if any(isinstance(each.state, State) for each in _known.nested(optimizer)):
        raise MTierInvalidArgumentError("this optimizer is offloaded already. Use that wrapper")
    _guards.check_unparked(p for group in optimizer.param_groups for p in group["params"])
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
        _storage.require_recent_pytorch("OffloadOptimizer")
        _check(optimizer)
        if not unrelated_graphs:
            _graphs.check_none_on(_where_capturable(optimizer))
        self._bucket_bytes = None if bucket_bytes is None else parse_size(bucket_bytes)
        memory_allocated(bank_id)  # so that a wrong bank, or no daemon, is an error now
        self._per_parameter = per_parameter
        self._pager = Pager(bank_id, "some of the optimizer's state stays resident")
        self._lender = Lender(self._pager)
        self.stats = self._pager.stats
        #: The one that it wraps.
        self.optimizer = optimizer
        self._page_out()
        _pages.trim_heap()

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
        """A copy of the wrapped one has plain dicts, in which its tensors are."""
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
        self._pager.start_round()
        self._pager.window = self._bucket_size()
        known = len(self.state)
        try:
            if self._steps_in_buckets():
                step = functools.partial(self._step_buckets, _known.bare(type(inner).step))
                return Optimizer.profile_hook_step(step)(inner, *args, **options)
            with _whole.stepping(
                _whole.Step(self._pager, _known.nested(inner), self._step_buckets)
            ):
                return inner.step(*args, **options)
        finally:
            self._page_out()
            if len(self.state) > known:
                _pages.trim_heap()

    def _steps_in_buckets(self) -> bool:
        inner = self.optimizer
        alone = self._per_parameter or _known.is_known(type(inner))
        return alone and not _known.is_patched(inner) and len(_known.nested(inner)) == 1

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
        groups = inner.param_groups
        places = (
            ((number, place, parameter), 0 if parameter.grad is None else bytes_of(parameter))
            for number, group in enumerate(groups)
            for place, parameter in enumerate(group["params"])
        )
        buckets: list[Bucket] = in_buckets(places, self._pager.window)
        counters, parted = Counters(inner), Groups(groups)
        with self._lender.paused(), _in_parts(inner):
            for index, bucket in enumerate(buckets):
                try:
                    self._load(inner, bucket, *buckets[index + 1 : index + 2])
                except MTierError as error:
                    done = sum(map(len, buckets[:index]))
                    message = f"{error}. The first {done} parameters have stepped"
                    raise type(error)(message) from None
                inner.param_groups = parted.parts(bucket)
                if index:
                    counters.rewind()
                step(inner, **options)
                parted.note(inner.param_groups)
                self._lender.page_out(self._state(inner).of(p for _, _, p in bucket))
                self._pager.trim()
        parted.keep_changes()
        return loss

    def _load(self, inner: Optimizer, bucket: Bucket, following: Bucket | None = None) -> None:
        now, later = (
            list(self._state(inner).of(p for _, _, p in each if p.grad is not None))
            for each in (bucket, following or [])
        )
        self._pager.start_loading(storages_of(now), storages_of(later))
        self._lender.page_in(now)

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, it refers to the live state. That stays in the bank while it is saved."""
        self._page_out()
        with self._lender.paused():
            packed = self.optimizer.state_dict()
        _link_states(packed)
        return packed

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """As the wrapped optimizer's. The tensors are copied straight to the bank."""
        packed = {**state_dict, **self._paged_state(state_dict)}
        try:
            with self._lender.paused(), self._pager.paging_results():
                return self.optimizer.load_state_dict(packed, *args, **kwargs)
        finally:
            del packed  # or what was converted would be stored twice
            self._page_out()

    def _paged_state(self, packed: dict[str, Any]) -> dict[str, Any]:
        """Its "state", if it has PyTorch's form, on the devices that PyTorch would choose."""
        if not isinstance(saved := packed.get("state"), Mapping):
            return {}
        numbers = (key for group in packed.get("param_groups", ()) for key in group["params"])
        devices = dict(zip(numbers, (p.device for g in self.param_groups for p in g["params"])))
        return {
            "state": {
                key: self._lender.borrow(own, devices[key]) if key in devices else own
                for key, own in saved.items()
            }
        }

    def _bucket_size(self) -> int:
        if self._bucket_bytes is not None:
            return self._bucket_bytes
        total = sum(bytes_of(p) for g in self.param_groups for p in g["params"] if p.requires_grad)
        return min(max(total // _BUCKETS, _LEAST_BUCKET), _LARGEST_BUCKET)

    def _states(self) -> list[State]:
        """Of the optimizer, and of those that it wraps. A load or a reset puts in plain dicts."""
        owners = [each for each in _known.nested(self.optimizer) if "state" in vars(each)]
        states: dict[int, State] = {}
        for owner, own in [(owner, owner.state) for owner in owners]:
            if id(own) not in states:
                states[id(own)] = own if isinstance(own, State) else State(self._lender, own)
            owner.state = states[id(own)]
        return list(states.values())

    def _state(self, owner: Optimizer) -> State:
        if not isinstance(owner.state, State):
            self._states()
        return typing.cast(State, owner.state)

    def _page_out(self) -> None:
        self._pager.window = self._bucket_size()
        self._lender.page_out(own for state in self._states() for own in state.of(state))
        self._pager.flush()


@contextlib.contextmanager
def _in_parts(optimizer: Optimizer) -> Iterator[None]:
    """Its groups may be replaced. A subclass's call of `super().step` runs no hook."""
    own = vars(optimizer)
    before = {name: own[name] for name in ("param_groups", *_torch.STEP_HOOKS)}
    try:
        own.update({name: collections.OrderedDict() for name in _torch.STEP_HOOKS})
        yield
    finally:
        own.update(before)


def _link_states(packed: dict[Any, Any]) -> None:
    """Wherever in a state_dict the optimizer has put them."""
    for key, value in packed.items():
        if isinstance(value, ParameterState):
            packed[key] = SavedState(value)
        elif type(value) is dict:
            _link_states(value)


def _rewrap(
    optimizer: Optimizer, bank: BankRef, bucket_bytes: int | None, per_parameter: bool
) -> OffloadOptimizer:
    return OffloadOptimizer(optimizer, bank, bucket_bytes=bucket_bytes, per_parameter=per_parameter)
