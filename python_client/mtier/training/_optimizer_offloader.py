"""Keeps an optimizer's state in a bank, for `OffloadOptimizer` and for `fit`."""

from __future__ import annotations

import collections
import contextlib
import typing
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from mtier import _graphs
from mtier.bank_info import BankRef
from mtier.errors import MTierError
from mtier.training import _memory, _optimizer_turns, _whole_step
from mtier.training._buckets import Bucket, step_each
from mtier.training._optimizer_classes import is_elementwise, is_known, with_wrapped
from mtier.training._optimizer_slices import slices
from mtier.training._optimizer_state import (
    ParameterState,
    SavedState,
    State,
    StateLoader,
    movable_bytes,
)
from mtier.training._optimizer_turns import Turn
from mtier.training._paged_tensor import storages_in
from mtier.training._pager import PagedStorage, Pager
from mtier.training._storage import bytes_of
from mtier.training._transfers import fit_ahead, start_loading
from mtier.training._util import in_buckets, overriding

# Three buckets are resident at once.
_BUCKETS = 32
_LEAST_BUCKET = 64 << 10
_LARGEST_BUCKET = 128 << 20

Function = Callable[..., Any]
#: A turn, with the number of its parameter's group and its place there.
_Member = tuple[int, int, Turn]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def default_bucket(total: int) -> int:
    """For parameters of so many bytes."""
    return min(max(total // _BUCKETS, _LEAST_BUCKET), _LARGEST_BUCKET)


def check_can_move(optimizer: Optimizer) -> None:
    """Raises if a CUDA graph may be stepping its state."""
    groups = (group for group in optimizer.param_groups if group.get("capturable", True))
    _graphs.check_none_on(p.device for g in groups for p in g["params"] if optimizer.state.get(p))


class StateOffloader:
    """It holds the optimizer weakly. Its methods take the optimizer's own as arguments."""

    def __init__(self, optimizer: Optimizer, bank: BankRef, bucket_bytes: int | None) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.pager = Pager(bank, "some of the optimizer's state stays resident")
        self.loader = StateLoader(self.pager)
        #: Of the weights that step together. None is a share of them all.
        self.bucket_bytes = bucket_bytes
        #: Whether one bucket loads, and another leaves, while a third steps.
        self.overlaps = True

    @property
    def optimizer(self) -> Optimizer:
        return typing.cast(Optimizer, self._optimizer())

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Goes around a step of either kind."""
        self.pager.start_step()
        self.pager.window = self._bucket_size()
        try:
            yield
        finally:
            self.page_out()
            parameters = parameters_of(self.optimizer)
            operands = storages_in([*parameters, *(p.grad for p in parameters)])
            for pager in {paged.pager for paged in operands}:
                pager.start_step()
                pager.flush()
            if any(parameter.is_cpu for parameter in parameters):
                _memory.trim_heap()  # or the step's temporaries would stay resident

    def whole(self) -> contextlib.AbstractContextManager[None]:
        """Goes around a step that takes all the parameters at once."""
        step = _whole_step.Step(self.pager, with_wrapped(self.optimizer), self.step_in_buckets)
        return _whole_step.stepping(step)

    def step_in_buckets(
        self, step: Function, inner: Optimizer, closure: Function | None = None, **options: Any
    ) -> Any:
        """`step` is a class's bare one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        state = self._state(inner)
        fresh = [p for p in parameters_of(inner) if p not in state]
        with overriding(self.loader, paused=True):
            members = ((member, member[2].size) for member in self._members(step, inner))
            buckets = self._loaded(in_buckets(members, self.pager.window))
            with contextlib.closing(buckets):
                step_each(inner, buckets, lambda: step(inner, **options))
        for parameter in filter(state.__contains__, fresh):  # into a plain step's order
            dict.__setitem__(state, parameter, state.pop(parameter))
        return loss

    def _members(self, step: Function, inner: Optimizer) -> Iterator[_Member]:
        state, most = self._state(inner), self.pager.window
        known, elementwise = is_known(type(inner), step), is_elementwise(type(inner), step)
        unscales = getattr(inner, "grad_scale", None) is not None
        for number, group in enumerate(inner.param_groups):
            for place, p in enumerate(group["params"]):
                plain = known and not group.get("differentiable")
                plain = plain and _optimizer_turns.can_stand_in(p)
                large = plain and elementwise and p.nbytes > most
                if large and _optimizer_turns.can_slice(p, state.get(p, {})):
                    spans = slices(p, most, fused=bool(group.get("fused")))
                    sliced = _optimizer_turns.Sliced(p, spans, state, self.pager, unscales=unscales)
                    yield from ((number, place, turn) for turn in sliced.turns())
                else:
                    turn = _optimizer_turns.whole(p, state, stands_in=plain, unscales=unscales)
                    yield number, place, turn

    def _loaded(self, buckets: list[list[_Member]]) -> Generator[Bucket]:
        """Yields each bucket while all that it needs is in memory, and the next one is loading."""
        coming, done = collections.deque(buckets), set[tuple[int, int]]()
        del buckets  # a turn holds its storages, and a parameter's old state may be replaced
        is_on_cpu = any(parameter.is_cpu for parameter in parameters_of(self.optimizer))
        while coming:
            bucket = coming.popleft()
            now, later = _storages(bucket), _storages(coming[0] if coming else [])
            with contextlib.ExitStack() as turns:
                try:
                    with self.pager.lock:
                        start_loading(now)
                        if self.overlaps:
                            start_loading(fit_ahead([each for each in later if each not in now]))
                    loaded = [(n, at, turns.enter_context(t.stepping())) for n, at, t in bucket]
                except MTierError as error:
                    message = f"{error}. The first {len(done)} parameters have stepped"
                    raise type(error)(message) from None
                yield loaded
            done.update(member[:2] for member in bucket)
            for paged in now.keys() - later:
                paged.unload()
            for pager in dict.fromkeys([self.pager, *(paged.pager for paged in now)]):
                pager.trim(0, later) if self.overlaps else pager.write_back(0, later)
            if is_on_cpu:
                _memory.trim_heap()  # the next bucket's temporaries seldom fit this one's holes

    def save(self, state_dict: Function) -> dict[str, Any]:
        self.page_out()
        with overriding(self.loader, paused=True):
            packed: dict[str, Any] = state_dict()
        _link_states(packed)
        return packed

    def load(self, load: Function, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        packed = {**state_dict, **self._paged_state(state_dict)}
        try:
            with overriding(self.loader, paused=True), overriding(self.pager, pages_results=True):
                return load(packed, *args, **kwargs)
        finally:
            del packed  # or what was converted would be stored twice
            self.page_out()

    def _paged_state(self, packed: dict[str, Any]) -> dict[str, Any]:
        """A paged "state" item, on the parameters' devices. Empty unless it has PyTorch's form."""
        if not isinstance(saved := packed.get("state"), Mapping):
            return {}
        numbers = (key for group in packed.get("param_groups", ()) for key in group["params"])
        devices = dict(zip(numbers, (p.device for p in parameters_of(self.optimizer))))
        return {
            "state": {
                key: self.loader.page_saved(own, devices[key]) if key in devices else own
                for key, own in saved.items()
            }
        }

    def page_out(self) -> None:
        """Sends away all the state that does not stay."""
        self.pager.window = self._bucket_size()
        self.loader.page_out(own for state in self._states() for own in state.of(state))
        self.pager.flush()

    def keep(self, most_bytes: float) -> None:
        """The states of as many parameters as fit stay in memory, or come back. The rest leave."""
        states = [own for state in self._states() for own in state.of(state)]
        for own in states:
            if isinstance(own, ParameterState):
                own.stays = 0 < (size := movable_bytes(own)) <= most_bytes
                most_bytes -= size * own.stays
        self.pager.start_step()
        self.page_out()
        self.loader.page_in([own for own in states if getattr(own, "stays", False)])

    def remove(self) -> None:
        """The optimizer has plain dicts of ordinary tensors again."""
        for state in self._states():
            self.loader.page_in(list(state.of(state)))
            plain: dict[Any, Any] = collections.defaultdict(dict)
            for key, own in state.items():
                plain[key] = dict(dict.items(own)) if isinstance(own, ParameterState) else own
            for owner in with_wrapped(self.optimizer):
                if vars(owner).get("state") is state:
                    owner.state = plain  # type: ignore[assignment]

    def _bucket_size(self) -> int:
        if self.bucket_bytes is not None:
            return self.bucket_bytes
        trainable = (p for p in parameters_of(self.optimizer) if p.requires_grad)
        return default_bucket(sum(map(bytes_of, trainable)))

    def _states(self) -> list[State]:
        """Those of it and all that it wraps. It replaces the plain dicts that a load leaves."""
        owners = [each for each in with_wrapped(self.optimizer) if "state" in vars(each)]
        states: dict[int, State] = {}
        for owner, own in [(owner, owner.state) for owner in owners]:
            if id(own) not in states:
                states[id(own)] = own if isinstance(own, State) else State(self.loader, own)
            owner.state = states[id(own)]
        return list(states.values())

    def _state(self, owner: Optimizer) -> State:
        if not isinstance(owner.state, State):
            self._states()
        return typing.cast(State, owner.state)


def _storages(bucket: list[_Member]) -> dict[PagedStorage, None]:
    return dict.fromkeys(paged for _, _, turn in bucket for paged in turn.storages)


def _link_states(packed: dict[Any, Any]) -> None:
    """Makes a SavedState of each parameter's state, wherever in a state_dict it is."""
    for key, value in packed.items():
        if isinstance(value, ParameterState):
            packed[key] = SavedState(value)
        elif type(value) is dict:
            _link_states(value)
