"""What an optimizer is given for one parameter, or for one slice of it, while its bucket steps.

A known optimizer gets a *stand-in* for a slice, and for a parameter whose weight or gradient is
paged. That is an ordinary tensor over the same memory, with a gradient and a state.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from mtier import _aliases, _torch
from mtier.training import _storage
from mtier.training._optimizer_state import ParameterState, State, storages_of
from mtier.training._paged_tensor import PagedTensor, storages_in
from mtier.training._pager import PagedStorage, Pager
from mtier.training._storage import View

_SIMPLE = (torch.Tensor, nn.Parameter, PagedTensor)


class Turn(NamedTuple):
    #: The bytes of the weights that it steps.
    size: int
    #: What to load for it.
    storages: list[PagedStorage]
    #: Gives what the optimizer is to step.
    stepping: Callable[[], contextlib.AbstractContextManager[torch.Tensor]]


def can_stand_in(parameter: torch.Tensor) -> bool:
    return (gradient := parameter.grad) is not None and all(
        type(each) in _SIMPLE and each.layout is torch.strided and each.dtype == parameter.dtype
        for each in (parameter, gradient)
    )


def can_slice(parameter: torch.Tensor, state: dict[Any, Any]) -> bool:
    """Whether its gradient and its state have their elements in the same order as it has."""
    tensors: list[Any] = [v for v in (parameter.grad, *dict.values(state)) if _has_elements(v)]
    return (
        parameter.is_floating_point()
        and _aliases.is_dense(parameter)
        and all(type(each) in _SIMPLE and each.device == parameter.device for each in tensors)
        and all((t.shape, t.stride()) == (parameter.shape, parameter.stride()) for t in tensors)
        and not any(each.is_neg() for each in (parameter, *tensors))
    )


def _has_elements(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _ordinary(tensor: torch.Tensor, span: range | None, *, writes: bool = True) -> torch.Tensor:
    """A new tensor over its elements, or over a range of them."""
    view = View.of(tensor)
    if span is not None:
        view = View(view.dtype, view.offset + span.start, (len(span),), (1,))
    if not isinstance(tensor, PagedTensor):
        return view.on(tensor.untyped_storage())
    paged, pager = tensor.paged, tensor.paged.pager
    with pager.lock:
        memory = pager.load_for_writing([paged])[0] if writes else pager.load_for_reading(paged)
        return view.on(memory)


@contextlib.contextmanager
def _standing_in(parameter: torch.Tensor, span: range | None, unscales: bool) -> Iterator[Any]:
    """`unscales` says that a fused kernel writes the gradient, which its version does not show."""
    gradient: Any = parameter.grad
    stand_in = _ordinary(parameter, span)
    stand_in.grad = _ordinary(gradient, span, writes=unscales)
    versions = _torch.version(stand_in), _torch.version(stand_in.grad)
    try:
        yield stand_in
    finally:
        if _torch.version(stand_in) != versions[0]:
            _torch.mark_written([parameter])
        if _torch.version(stand_in.grad) != versions[1]:
            _ordinary(gradient, span)
            _torch.mark_written([gradient])
        # The groups of this bucket outlive it.
        stand_in.grad, stand_in.data = None, _storage.nothing_like(stand_in)


def whole(parameter: torch.Tensor, state: State, *, stands_in: bool, unscales: bool) -> Turn:
    if parameter.grad is None:
        return Turn(0, [], lambda: contextlib.nullcontext(parameter))
    paged = storages_in([parameter, parameter.grad]) if stands_in else []

    @contextlib.contextmanager
    def stepping() -> Iterator[torch.Tensor]:
        state.loader.page_in(list(state.of([parameter])))
        if paged:
            with _standing_in(parameter, None, unscales) as stand_in:
                if parameter in state:
                    dict.__setitem__(state, stand_in, state[parameter])
                try:
                    yield stand_in
                finally:
                    if stand_in in state:
                        dict.__setitem__(state, parameter, state.pop(stand_in))
        else:
            yield parameter
        state.loader.page_out(state.of([parameter]))

    storages = paged + storages_of(state.of([parameter]))
    return Turn(_storage.bytes_of(parameter), storages, stepping)


class Sliced:
    """One step of one parameter, in slices. Paged state is in pieces, one for each slice."""

    def __init__(
        self,
        parameter: torch.Tensor,
        spans: list[range],
        state: State,
        pager: Pager,
        *,
        unscales: bool,
    ) -> None:
        self._parameter = parameter
        self._spans = spans
        self._state = state
        self._pager = pager
        self._unscales = unscales
        self._own = next(state.of([parameter]), ParameterState(state.loader))
        self._pieces = {
            key: value.paged.pager.split(value.paged, [len(s) * value.itemsize for s in spans])
            for key, value in dict.items(self._own)
            if isinstance(value, PagedTensor) and _storage.fills(value, value.paged.size)
        }
        #: The state that this step makes. The parameter gets it once every slice has stepped.
        self._made: dict[Any, Any] = {}
        self._left = len(spans)

    def turns(self) -> Iterator[Turn]:
        operands = storages_in([self._parameter, self._parameter.grad])
        for index, span in enumerate(self._spans):
            pieces = [each[index] for each in self._pieces.values() if each]
            stepping = functools.partial(self._stepping, index)
            yield Turn(len(span) * self._parameter.itemsize, operands + pieces, stepping)

    @contextlib.contextmanager
    def _stepping(self, index: int) -> Iterator[torch.Tensor]:
        with _standing_in(self._parameter, self._spans[index], self._unscales) as stand_in:
            own = {key: self._part(key, index) for key in self._own}
            given = {key for key, value in own.items() if value is not None}
            dict.__setitem__(self._state, stand_in, own)
            try:
                yield stand_in
            finally:
                del self._state[stand_in]
            self._keep({key: value for key, value in own.items() if key not in given}, index)
        self._left -= 1
        if not self._left and self._made:
            dict.update(self._own, self._made)
            dict.__setitem__(self._state, self._parameter, self._own)
        if not self._left:
            self._state.loader.page_out([self._own])

    def _part(self, key: Any, index: int) -> Any:
        value = dict.__getitem__(self._own, key)
        if pieces := self._pieces.get(key):
            (memory,) = pieces[index].pager.load_for_writing([pieces[index]])
            return _storage.flat(memory, value.dtype)
        if _has_elements(value):
            return _ordinary(value, self._spans[index])
        # Each slice starts from the same count of steps, and the last one advances it.
        is_last = index == len(self._spans) - 1
        return value.clone() if isinstance(value, torch.Tensor) and not is_last else value

    def _keep(self, made: dict[Any, Any], index: int) -> None:
        """Takes a slice's new state."""
        itemsizes = (value.itemsize for value in made.values() if _has_elements(value))
        size = 0 if self._made else sum(itemsizes) * self._parameter.numel()
        stays = self._state.loader.admit(self._own, size)
        for key, value in made.items():
            if key not in self._made:
                self._made[key] = self._new(value.dtype, stays) if _has_elements(value) else value
            if isinstance(entire := self._made[key], PagedTensor):
                entire.paged.pieces[index] = self._pager.adopt(value.untyped_storage())
            elif _has_elements(value):
                _ordinary(entire, self._spans[index]).copy_(value)

    def _new(self, dtype: torch.dtype, stays: bool) -> torch.Tensor:
        shape, strides, device = (
            self._parameter.shape,
            self._parameter.stride(),
            self._parameter.device,
        )
        like = torch.empty_strided(shape, strides, dtype=dtype, device=device if stays else "meta")
        if stays:
            return like
        paged = PagedStorage(self._pager, device, like.nbytes)
        paged.pieces = [PagedStorage(self._pager, device, 0) for _ in self._spans]
        return PagedTensor.over(paged, like)
