"""Stepping an optimizer a few of its parameters at a time, with the results of one whole step."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from mtier import _torch
from mtier.training._util import overriding

#: Parameters or their stand-ins, each with the number of its group and its place there.
Bucket = list[tuple[int, int, torch.Tensor]]
Group = dict[str, Any]

# The keys of a group that have an item for each parameter.
_LISTS = ("params", "param_names")


def _is_scalar_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


def _copy_scalars(holder: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        key: value.clone() if isinstance(value, torch.Tensor) else value
        for key, value in holder.items()
        if isinstance(key, str) and (isinstance(value, (int, float)) or _is_scalar_tensor(value))
    }


def _part_of(group: Group, members: Bucket) -> Group:
    lists = {key: [group[key][at] for _, at, _ in members] for key in _LISTS if key in group}
    return {**group, **_copy_scalars(group), **lists, "params": [p for _, _, p in members]}


@torch.no_grad()
def _keep_changes(group: Group, part: Group) -> None:
    for key, value in part.items():
        old: Any = group.get(key)
        if key in _LISTS or value is old:
            continue
        if _is_scalar_tensor(old) and _is_scalar_tensor(value):
            old.copy_(value.view_as(old))  # a scheduler may hold the learning rate's tensor
        else:
            group[key] = value


def step_each(
    optimizer: torch.optim.Optimizer, buckets: Iterable[Bucket], step: Callable[[], object]
) -> None:
    """Calls `step` for each bucket, while the optimizer's groups have only its parameters.

    Each bucket starts from the same scalars. So a count of steps rises by only one, whether the
    optimizer keeps it in itself, in its state or in a group.
    """
    groups = optimizer.param_groups
    holders: list[dict[Any, Any]] = [vars(optimizer), optimizer.state]
    counters = [(holder, _copy_scalars(holder)) for holder in holders]
    # For each group, the part that had most to do. Some optimizers count no step for an idle one.
    busiest: dict[int, tuple[int, Group]] = {}
    # A subclass's call of `super().step` must not run the hooks for each bucket.
    no_hooks: dict[str, object] = {name: collections.OrderedDict() for name in _torch.STEP_HOOKS}
    with overriding(optimizer, param_groups=groups, **no_hooks):
        for index, bucket in enumerate(buckets):
            optimizer.param_groups = [
                _part_of(group, [member for member in bucket if member[0] == number])
                for number, group in enumerate(groups)
            ]
            for holder, before in counters if index else ():
                for key in _copy_scalars(holder).keys() - before.keys():
                    del holder[key]
                holder.update(_copy_scalars(before))
            step()
            for number, part in enumerate(optimizer.param_groups):
                work = bool(part["params"]) + any(p.grad is not None for p in part["params"])
                if work >= busiest.get(number, (0, part))[0]:
                    busiest[number] = work, part
    for group, (_, part) in zip(groups, busiest.values()):
        _keep_changes(group, part)
