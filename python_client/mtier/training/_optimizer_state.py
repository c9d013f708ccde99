"""An optimizer's state, whose tensors are in a bank until something asks for them.

Between uses, the state's dicts hold paged tensors. Code that asks for one gets an ordinary tensor,
which is paged out again once that code lets go of it. An optimizer that first gathers the state of
all its parameters would load all of it that way. When that is seen, the tensors that it holds are
made paged in place, and it gets paged tensors for the rest of the step.
"""

from __future__ import annotations

import collections
import copy
import functools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from mtier import _torch
from mtier._lazy import LazyDict
from mtier._replace import replace_data
from mtier.training import _storage
from mtier.training._paged_tensor import PagedTensor, storages_in
from mtier.training._pager import PagedStorage, Pager

# A loop over the parameters still has the last one's state while it asks for the next one's.
_MOST_HELD = 1
_PLAIN_DICTS = (dict, collections.OrderedDict)


def _parts_of(states: Iterable[dict[Any, Any]]) -> Iterator[torch.Tensor]:
    return (part for state in states for v in dict.values(state) for part in _storage.parts(v))


def storages_of(states: Iterable[dict[Any, Any]]) -> list[PagedStorage]:
    return storages_in(_parts_of(states))


def movable_bytes(state: dict[Any, Any]) -> int:
    """Of a parameter's state, wherever it is."""
    parts = _parts_of([state])
    return sum(p.nbytes for p in parts if isinstance(p, PagedTensor) or _storage.is_pageable(p))


def _reduce_to(kind: type, args: tuple[Any, ...], items: dict[Any, Any]) -> tuple[Any, ...]:
    return kind, args, None, None, iter(dict.items(items))


class StateLoader:
    """Turns the tensors of parameters' states from paged to ordinary, and back."""

    def __init__(self, pager: Pager) -> None:
        self._pager = pager
        #: By id, the states that may have ordinary tensors.
        self._loaded: dict[int, dict[Any, Any]] = {}
        #: The bytes asked for or stored since `_loaded` was last paged out.
        self._new_bytes = 0
        #: Whether the optimizer has been seen to hold the state of many parameters at once.
        self._gathering = False
        #: While this is set, the dicts give what they hold.
        self.paused = False
        #: The bytes of new state that may still stay in memory.
        self.spare: float = 0

    def admit(self, state: dict[Any, Any], size: int) -> bool:
        """Whether a state of this size stays in memory. It does if there is room to spare."""
        if not isinstance(state, ParameterState):
            return False
        if not state.stays and 0 < size <= self.spare:
            state.stays, self.spare = True, self.spare - size
        return state.stays

    def note_use(self, state: dict[Any, Any], value: object) -> None:
        """`value` has been stored in `state`, or asked for."""
        if self.paused or not (size := sum(map(_storage.bytes_of, _storage.parts(value)))):
            return
        self._new_bytes += size
        if self._new_bytes > self._pager.window:
            others = [each for each in self._loaded.values() if each is not state]
            held = self._page_out_all(others)
            self._gathering |= len(held) > _MOST_HELD and sum(held) > self._pager.window
            if self._gathering:
                for part in filter(self._can_page, _parts_of(others)):
                    replace_data(part, PagedTensor.adopt(self._pager, part), [])
            self._new_bytes = 0
            self._pager.trim(self._pager.window, storages_of([state]))
        self._loaded[id(state)] = state

    def get(self, state: dict[Any, Any], key: Any) -> Any:
        """`state[key]`, as the optimizer or the program is to see it."""
        self.note_use(state, dict.__getitem__(state, key))
        if not self.paused:
            (self._page_out if self._gathering else self._page_in)(state, key)
        return dict.__getitem__(state, key)

    def page_in(self, states: list[dict[Any, Any]]) -> None:
        for state in states:
            for key in list(state):
                self._page_in(state, key)

    def page_out(self, states: Iterable[dict[Any, Any]]) -> None:
        """A tensor that the program holds stays as it is, since it may be given other data."""
        self._loaded.clear()
        self._page_out_all(states)
        self._new_bytes, self._gathering = 0, False

    def page_saved(self, saved: Any, device: torch.device) -> Any:
        """A parameter's saved state as paged tensors, whose bytes go straight to the bank."""

        def page(key: object, part: torch.Tensor) -> torch.Tensor:
            if isinstance(part, PagedTensor):
                if part.paged.pager is self._pager:
                    return PagedTensor.over(part.paged, part)
                part = part.mtier_source()
            if key != "step" and _storage.is_pageable(part):
                # A slice has no other holders, so it may leave while `saved` lives.
                return PagedTensor.over(self._pager.adopt(part.untyped_storage()[:], device), part)
            is_live = isinstance(saved, SavedState) and saved.state.loader() is self
            return part if is_live else part.clone()

        if not isinstance(saved, dict):
            return saved
        return {
            key: _storage.map_parts(functools.partial(page, key), value)
            if isinstance(value, torch.Tensor)
            else copy.deepcopy(value)
            for key, value in saved.items()
        }

    def _page_out_all(self, states: Iterable[dict[Any, Any]]) -> list[int]:
        """For each state of which the program still holds tensors, returns their bytes."""
        held = []
        for state in states:
            is_new = self.spare > 0 and getattr(state, "is_new", False)
            if self.admit(state, movable_bytes(state) if is_new else 0):
                self._loaded.pop(id(state), None)
            elif size := sum(self._page_out(state, key) for key in list(state)):
                held.append(size)
            else:
                self._loaded.pop(id(state), None)
        return held

    def _can_page(self, part: torch.Tensor) -> bool:
        pageable = _storage.is_pageable(part)
        if pageable and _storage.is_address_taken(part.untyped_storage()):
            self._pager.warn_of_address()
            return False
        return pageable

    def _page_in(self, state: dict[Any, Any], key: Any) -> None:
        def load(part: torch.Tensor) -> torch.Tensor:
            if not isinstance(part, PagedTensor):
                return part
            return part.on(*part.paged.pager.load_for_writing([part.paged]))

        with _torch.inference_mode(False):  # it may outlast the mode
            dict.__setitem__(state, key, _storage.map_parts(load, dict.__getitem__(state, key)))

    def _page_out(self, state: dict[Any, Any], key: Any) -> int:
        """Returns the bytes that stay because the program holds them."""

        def page(part: torch.Tensor) -> torch.Tensor:
            return PagedTensor.adopt(self._pager, part) if self._can_page(part) else part

        value = dict.__getitem__(state, key)
        if not (size := sum(part.nbytes for part in filter(self._can_page, _storage.parts(value)))):
            return 0
        if isinstance(state, ParameterState):
            state.is_new = False
        original = weakref.ref(value)
        with _torch.inference_mode(False):
            dict.__setitem__(state, key, _storage.map_parts(page, value))
        del value
        if (value := original()) is None:
            return 0
        dict.__setitem__(state, key, value)
        return size


class ParameterState(LazyDict):
    """One parameter's state, which tells the loader of each use."""

    #: Whether its tensors are ordinary ones between steps too.
    stays = False
    #: Whether none of its tensors has been paged.
    is_new = True

    def __init__(self, loader: StateLoader, items: Any = ()) -> None:
        super().__init__(items)
        # The loader holds this for a while, and a cycle would keep the bank's room.
        self.loader = weakref.ref(loader)

    def __getitem__(self, key: Any) -> Any:
        loader = self.loader()
        return dict.__getitem__(self, key) if loader is None else loader.get(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        dict.__setitem__(self, key, value)
        if (loader := self.loader()) is not None:
            loader.note_use(self, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def copy(self) -> Any:
        return dict(self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce_to(collections.OrderedDict, (), self)


class State(collections.defaultdict[Any, Any]):
    """An optimizer's `state`."""

    def __init__(self, loader: StateLoader, items: dict[Any, Any]) -> None:
        super().__init__(functools.partial(ParameterState, loader), items)
        self.loader = loader
        self._last_key: object = None

    def __setitem__(self, key: Any, state: Any) -> None:
        super().__setitem__(key, state)
        # A plain dict does not report what is put in it, but the last one has been filled by now.
        for each in (self.get(self._last_key, ()), state):
            for value in list(each.values()) if type(each) in _PLAIN_DICTS else ():
                self.loader.note_use(each, value)
        self._last_key = key

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def of(self, keys: Iterable[Any]) -> Iterator[dict[Any, Any]]:
        """Their states. A plain dict that nothing else holds first becomes a ParameterState."""
        for key in list(keys):
            if type(self.get(key)) in _PLAIN_DICTS and self._holds_alone(key):
                dict.__setitem__(self, key, ParameterState(self.loader, self[key]))
            if isinstance(state := self.get(key), dict):
                yield state

    def _holds_alone(self, key: Any) -> bool:
        alone: dict[Any, object] = {key: {}}
        return sys.getrefcount(self[key]) == sys.getrefcount(alone[key])

    def copy(self) -> Any:
        return collections.defaultdict(dict, self)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce_to(collections.defaultdict, (dict,), self)


class SavedState(dict[Any, Any]):
    """A parameter's part of `state_dict()`. Storing in it changes the state, as in PyTorch."""

    def __init__(self, state: ParameterState) -> None:
        def alias(part: torch.Tensor) -> torch.Tensor:
            return part.for_state_dict() if isinstance(part, PagedTensor) else part

        super().__init__({key: _storage.map_parts(alias, v) for key, v in dict.items(state)})
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self.state[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        # What a weights_only load accepts, which a call of `dict` is not.
        return _reduce_to(collections.OrderedDict, (), self)


_torch.walk_like(SavedState, dict)
