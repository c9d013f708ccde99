"""Giving a module the tensors of a share in place of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from mtier import _layout
from mtier.errors import MTierInvalidArgumentError

_MOST_NAMED = 5


class _Slot(NamedTuple):
    """One place where a module holds a tensor."""

    owner: nn.Module
    attribute: str
    name: str
    tensor: torch.Tensor


def _slots(model: nn.Module) -> Iterator[_Slot]:
    for prefix, owner in model.named_modules(remove_duplicate=False):
        for held in (owner._parameters, owner._buffers, vars(owner)):
            for attribute, value in held.items():
                if isinstance(value, torch.Tensor):
                    yield _Slot(owner, attribute, _join(prefix, attribute), value)


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _pairs(into: object, state: Any) -> Iterator[tuple[nn.Module, Any]]:
    """Each module of `into`, with its part of `state`."""
    if isinstance(into, nn.Module):
        yield into, state
    elif isinstance(into, Mapping):
        for key, part in into.items():
            yield from _pairs(part, state.get(key) if isinstance(state, Mapping) else None)
    else:
        raise MTierInvalidArgumentError(
            f"into holds a {type(into).__name__}. Give a module, or a dict of modules"
        )


def sole_gpu(into: object) -> torch.device | None:
    """The GPU that holds every parameter of `into`, if one does."""
    devices = {p.device for module, _ in _pairs(into, None) for p in module.parameters()}
    return devices.pop() if len(devices) == 1 and next(iter(devices)).type == "cuda" else None


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"{name!r:.120}" for name in names[:_MOST_NAMED]) + more


def _choose(slots: list[_Slot], state: Mapping[str, Any]) -> dict[int, torch.Tensor]:
    """For each of the model's tensors, by id, the share's. One name is enough for a tied group."""
    chosen: dict[int, torch.Tensor] = {}
    for _, _, name, own in slots:
        offered = state.get(name)
        if not isinstance(offered, torch.Tensor):
            continue
        if _layout.is_distributed(own):
            raise MTierInvalidArgumentError(f"{name!r} is a DTensor. Attach before sharding")
        if not nn.parameter.is_lazy(own) and offered.shape != own.shape:
            raise MTierInvalidArgumentError(
                f"{name!r} has shape {tuple(offered.shape)} in the share and {tuple(own.shape)} in "
                "the model. Build the model as it was when published"
            )
        earlier = chosen.setdefault(id(own), offered)
        if earlier is not offered and not torch.equal(earlier, offered):
            raise MTierInvalidArgumentError(
                f"{name!r} is tied to another tensor in the model, and differs from it in the "
                "share. Build the model without the tie"
            )
    return chosen


def _plan(model: nn.Module, state: Any) -> list[tuple[_Slot, torch.Tensor]]:
    slots = list(_slots(model))
    chosen = _choose(slots, state) if isinstance(state, Mapping) else {}
    missing = [slot for slot in slots if id(slot.tensor) not in chosen]
    # If nothing matches, the names must be wrong, wherever the model is.
    if lacking := [slot.name for slot in missing if slot.tensor.is_meta or not chosen]:
        held = _some([str(key) for key in state]) if isinstance(state, Mapping) else "no such dict"
        raise MTierInvalidArgumentError(
            f"the share has nothing for {_some(lacking)}, which would be left "
            f"{'on meta' if any(slot.tensor.is_meta for slot in missing) else 'unloaded'}; it has "
            f"{held}. Publish the whole module, or give those tensors values first"
        )
    return [(slot, chosen[id(slot.tensor)]) for slot in slots if id(slot.tensor) in chosen]


def assign(into: object, state: Any) -> None:
    """Changes nothing unless all of it fits."""
    pairs = list(_pairs(into, state))
    plans = [_plan(model, part) for model, part in pairs]
    # By the share's tensor, so that a tie on either side ends as one Parameter.
    parameters: dict[int, nn.Parameter] = {}
    for plan in plans:
        for slot, tensor in plan:
            if slot.attribute not in slot.owner._parameters:
                setattr(slot.owner, slot.attribute, tensor)
                continue
            if id(tensor) not in parameters:
                learns = slot.tensor.requires_grad and (
                    tensor.is_floating_point() or tensor.is_complex()
                )
                parameters[id(tensor)] = nn.Parameter(tensor, learns)
            setattr(slot.owner, slot.attribute, parameters[id(tensor)])
    for model, part in pairs:
        for prefix, owner in model.named_modules():
            if (key := _join(prefix, "_extra_state")) in (part or ()):
                owner.set_extra_state(part[key])
