"""Showing an optimizer a few of its parameters at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch

T = TypeVar("T")

#: Parameters, each with the number of its group and its place there.
Bucket = list[tuple[int, int, torch.Tensor]]


def in_buckets(sized: Iterable[tuple[T, int]], most_bytes: int) -> list[list[T]]:
    """At least one. An item larger than a bucket is alone in its own."""
    buckets: list[list[T]] = [[]]
    filled = 0
    for item, size in sized:
        if filled and size and filled + size > most_bytes:
            buckets.append([])
            filled = 0
        buckets[-1].append(item)
        filled += size
    return buckets


def part_of(group: dict[str, Any], number: int, bucket: Bucket) -> dict[str, Any]:
    """The group, with only the bucket's parameters."""
    places = [place for own, place, _ in bucket if own == number]
    listed = (key for key in ("params", "param_names") if key in group)
    return {**group, **{key: [group[key][place] for place in places] for key in listed}}


def _scalars(holder: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in holder.items()
        if isinstance(key, str)
        and (
            isinstance(value, (int, float))
            or (isinstance(value, torch.Tensor) and value.numel() == 1)
        )
    }


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


class Counters:
    """The numbers that an optimizer keeps for all its parameters, as they were before a step.

    Each bucket must begin from these, or a count of steps would count buckets.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        holders: list[dict[Any, Any]] = [vars(optimizer), optimizer.state]
        self._before = [
            (holder, {key: _copy(value) for key, value in _scalars(holder).items()})
            for holder in holders
        ]

    def rewind(self) -> None:
        for holder, before in self._before:
            for key in _scalars(holder).keys() - before.keys():
                del holder[key]
            holder.update({key: _copy(value) for key, value in before.items()})
