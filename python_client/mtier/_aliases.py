"""The tensors that a model holds, grouped by the memory that they have in common."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from mtier import _cuda, _layout, _torch
from mtier.errors import MTierInvalidArgumentError

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
# Most of a module's own attributes are of these, and `isinstance` with a tensor's class is slow.
_SCALARS = {bool, int, float, str, type(None)}

Place = tuple[nn.Module, str]


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its class computes its elements, as a quantized or a streamed weight's does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_lazy(tensor: torch.Tensor) -> bool:
    return issubclass(type(tensor), nn.parameter.UninitializedTensorMixin)  # type: ignore[attr-defined]


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether its elements simply lie in a storage, if only on meta."""
    unusual = is_wrapper(tensor) or is_lazy(tensor) or tensor.is_nested or tensor.is_quantized
    return not unusual and tensor.layout is torch.strided


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for tensors over one storage."""
    return _torch.storage_key(tensor.untyped_storage()) if is_strided(tensor) else id(tensor)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() or _layout.dense(tensor.shape, tensor.stride()) == tensor.stride()


@dataclasses.dataclass(eq=False)
class Held:
    """One tensor object of a model."""

    tensor: torch.Tensor
    #: A path to it, for messages.
    name: str
    #: The modules whose attribute it is. There are none if it lies deeper, as in a list.
    places: list[Place] = dataclasses.field(default_factory=list)


class Slot(NamedTuple):
    """One place where a module holds a tensor."""

    owner: nn.Module
    attribute: str
    held: Held


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    members: Iterable[object] = ()
    if isinstance(value, (list, tuple)):
        members = value
    elif isinstance(value, dict):
        members = dict.values(value)
    elif not (isinstance(value, nn.Module) or inspect.ismodule(value)):
        members = getattr(value, "__dict__", {}).values()
    return (m for m in members if type(m) not in _SCALARS and isinstance(m, torch.Tensor))


def find(model: nn.Module, found: dict[int, Held]) -> dict[str, Slot]:
    """The model's slots, by name. Their tensors, and those one step further, join `found` by id."""
    slots: dict[str, Slot] = {}
    for path, owner in model.named_modules(remove_duplicate=False):
        others = [item for item in vars(owner).items() if item[0] not in _OF_EVERY_MODULE]
        for attribute, value in (
            *_torch.parameters(owner).items(),
            *_torch.buffers(owner).items(),
            *others,
        ):
            if type(value) in _SCALARS:
                continue
            name = f"{path}.{attribute}" if path else attribute
            if isinstance(value, torch.Tensor):
                held = found.setdefault(id(value), Held(value, name))
                held.places.append((owner, attribute))
                slots[name] = Slot(owner, attribute, held)
                if is_wrapper(value):
                    continue
            for tensor in _tensors_in(value):
                found.setdefault(id(tensor), Held(tensor, name))
    return slots


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first element to the end of its last."""
    start, size = int(tensor.storage_offset()), tensor.element_size()
    return start * size, (start + _layout.extent(tensor.shape, tensor.stride())) * size


class Aliases:
    """Tensors of a model whose memory overlaps. Most are alone."""

    def __init__(self, first: Held) -> None:
        self.members = [first]

    @functools.cached_property
    def _bounds(self) -> tuple[int, int]:
        """The first element that any has in the storage, and how many there are to the last."""
        tensors = [member.tensor for member in self.members]
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise MTierInvalidArgumentError(
                f"{self.members[0].name!r} shares its memory with a tensor of another dtype, so it "
                "cannot take the share's. Pass copy=True"
            )
        starts, ends = zip(*map(_span, tensors))
        size = tensors[0].element_size()
        return min(starts) // size, (max(ends) - min(starts)) // size

    def _view(self, member: Held, memory: torch.Tensor) -> torch.Tensor:
        own = member.tensor
        offset = memory.storage_offset() + own.storage_offset() - self._bounds[0]
        return memory.as_strided(own.shape, own.stride(), offset)

    def covered_by(self, loaded: list[Held]) -> list[Held]:
        """The members all of whose elements are elements of those."""
        rest = [member for member in self.members if member not in loaded]
        if not (rest and loaded):
            return loaded
        if any(map(self._spans_all, loaded)):
            return self.members
        written = torch.zeros(self._bounds[1], dtype=torch.bool, device=_cuda.CPU)
        for member in loaded:
            self._view(member, written).fill_(True)
        return loaded + [member for member in rest if self._view(member, written).all()]

    def _spans_all(self, member: Held) -> bool:
        start, end = _span(member.tensor)
        spans = (_span(each.tensor) for each in self.members)
        return is_dense(member.tensor) and all(start <= s and e <= end for s, e in spans)

    def lay_out(
        self,
        values: dict[Held, torch.Tensor],
        take: Callable[[torch.Tensor], torch.Tensor],
    ) -> dict[Held, torch.Tensor]:
        """New data for every member, which overlaps as theirs does.

        `values` has the values of some, and the rest keep theirs. One that can serve as the memory
        of all is passed through `take`.
        """
        if len(self.members) == 1:
            return {member: take(value) for member, value in values.items()}
        for member, value in values.items():
            if self._spans_all(member) and _layout.is_laid_out(value, member.tensor.stride()):
                memory = take(value)
                break
        else:
            memory = torch.zeros(self._bounds[1], dtype=value.dtype, device=value.device)
            kept = {m: m.tensor for m in self.members if m not in values and not m.tensor.is_meta}
            for member, value in (*kept.items(), *values.items()):
                if not _layout.overlaps_itself(member.tensor):
                    self._view(member, memory).copy_(value)
        return {member: self._view(member, memory) for member in self.members}


def group(tensors: Iterable[Held]) -> dict[Held, Aliases]:
    """The group of each."""
    by_memory: dict[int, list[Held]] = {}
    for held in tensors:
        by_memory.setdefault(memory_of(held.tensor), []).append(held)
    groups: dict[Held, Aliases] = {}
    for sharers in by_memory.values():
        if len(sharers) == 1:
            groups[sharers[0]] = Aliases(sharers[0])
            continue
        reach = 0
        for held in sorted(sharers, key=lambda held: _span(held.tensor)):
            start, end = _span(held.tensor)
            if start >= reach:
                aliases = Aliases(held)
            else:
                aliases.members.append(held)
            groups[held], reach = aliases, max(reach, end)
    return groups
