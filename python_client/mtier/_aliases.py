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
class ModelTensor:
    """One tensor object of a model."""

    tensor: torch.Tensor
    #: A path to it, for messages.
    name: str
    #: The modules whose attribute it is. There are none if it lies deeper, as in a list.
    places: list[Place] = dataclasses.field(default_factory=list)


class Attribute(NamedTuple):
    """An attribute of a module that holds a tensor."""

    owner: nn.Module
    name: str
    target: ModelTensor

    def is_saved(self) -> bool:
        """Whether `state_dict` has it."""
        owner, name, _ = self
        is_buffer = name in _torch.buffers(owner) and name not in _torch.unsaved_buffers(owner)
        return is_buffer or name in _torch.parameters(owner)

    def is_recomputed(self) -> bool:
        """Whether a hook may set it before each forward pass, as weight_norm and pruning do."""
        return self.name in vars(self.owner) and bool(getattr(self.owner, _torch.FORWARD_PRE_HOOKS))


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    members: Iterable[object] = ()
    if isinstance(value, (list, tuple)):
        members = value
    elif isinstance(value, dict):
        members = dict.values(value)
    elif not (isinstance(value, nn.Module) or inspect.ismodule(value)):
        members = getattr(value, "__dict__", {}).values()
    return (m for m in members if type(m) not in _SCALARS and isinstance(m, torch.Tensor))


def find(model: nn.Module, found: dict[int, ModelTensor]) -> dict[str, Attribute]:
    """The model's tensor attributes, by path.

    Their tensors are added to `found`, by id. So are those in a list, dict or object that a module
    has as an attribute.
    """
    attributes: dict[str, Attribute] = {}
    for path, owner in model.named_modules(remove_duplicate=False):
        registered = *_torch.parameters(owner).items(), *_torch.buffers(owner).items()
        others = [item for item in vars(owner).items() if item[0] not in _OF_EVERY_MODULE]
        for attribute, value in (*registered, *others):
            if type(value) in _SCALARS:
                continue
            name = f"{path}.{attribute}" if path else attribute
            if isinstance(value, torch.Tensor):
                target = found.setdefault(id(value), ModelTensor(value, name))
                target.places.append((owner, attribute))
                attributes[name] = Attribute(owner, attribute, target)
                if is_wrapper(value):
                    continue
            for tensor in _tensors_in(value):
                found.setdefault(id(tensor), ModelTensor(tensor, name))
    return attributes


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first element to the end of its last."""
    start, size = int(tensor.storage_offset()), tensor.element_size()
    return start * size, (start + _layout.extent(tensor.shape, tensor.stride())) * size


class AliasGroup:
    """Tensors of a model whose memory overlaps. Most are alone."""

    def __init__(self, first: ModelTensor) -> None:
        self.members = [first]

    @functools.cached_property
    def _bounds(self) -> tuple[int, int]:
        """The group's first element in the storage, and the count from there to its last."""
        tensors = [member.tensor for member in self.members]
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise MTierInvalidArgumentError(
                f"{self.members[0].name!r} shares its memory with a tensor of another dtype, so it "
                "cannot take the share's. Pass copy=True"
            )
        starts, ends = zip(*map(_span, tensors))
        size = tensors[0].element_size()
        return min(starts) // size, (max(ends) - min(starts)) // size

    def _view(self, member: ModelTensor, memory: torch.Tensor) -> torch.Tensor:
        own = member.tensor
        offset = memory.storage_offset() + own.storage_offset() - self._bounds[0]
        return memory.as_strided(own.shape, own.stride(), offset)

    def covered_by(self, loaded: list[ModelTensor]) -> list[ModelTensor]:
        """The members that get every element once `loaded` are written."""
        rest = [member for member in self.members if member not in loaded]
        if not (rest and loaded):
            return loaded
        if any(map(self._spans_all, loaded)):
            return self.members
        written = torch.zeros(self._bounds[1], dtype=torch.bool, device=_cuda.CPU)
        for member in loaded:
            self._view(member, written).fill_(True)
        return loaded + [member for member in rest if self._view(member, written).all()]

    def _spans_all(self, member: ModelTensor) -> bool:
        start, end = _span(member.tensor)
        spans = (_span(each.tensor) for each in self.members)
        return is_dense(member.tensor) and all(start <= s and e <= end for s, e in spans)

    def lay_out(
        self,
        values: dict[ModelTensor, torch.Tensor],
        take: Callable[[torch.Tensor], torch.Tensor],
    ) -> dict[ModelTensor, torch.Tensor]:
        """New data for every member, which overlaps as theirs does.

        Members that are not in `values` keep their values. If one of `values` can be the memory of
        the whole group, `take` is given it, and returns it or a copy.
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


def group(tensors: Iterable[ModelTensor]) -> dict[ModelTensor, AliasGroup]:
    """The group of each."""
    by_memory: dict[int, list[ModelTensor]] = {}
    for target in tensors:
        by_memory.setdefault(memory_of(target.tensor), []).append(target)
    groups: dict[ModelTensor, AliasGroup] = {}
    for same_memory in by_memory.values():
        if len(same_memory) == 1:
            groups[same_memory[0]] = AliasGroup(same_memory[0])
            continue
        reach = 0
        for target in sorted(same_memory, key=lambda target: _span(target.tensor)):
            start, end = _span(target.tensor)
            if start >= reach:
                aliases = AliasGroup(target)
            else:
                aliases.members.append(target)
            groups[target], reach = aliases, max(reach, end)
    return groups
