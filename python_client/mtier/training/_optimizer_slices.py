"""Where to cut a parameter, so that its slices step to the very values that the whole would.

A CPU kernel gives each thread an equal share of the elements. The thread does whole vectors, and
then the rest one by one, which may round differently. So the elements that the slices leave over
must be those that the whole leaves over.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

# A multiple of the elements that any kernel takes at a time.
_VECTOR = 256
# PyTorch's GRAIN_SIZE: it starts no thread for fewer elements.
_GRAIN = 32768


def _divide_up(count: int, by: int) -> int:
    return -(-count // by)


def _without_leftovers(most: int, threads: int) -> int:
    """The longest slice of which each thread's share is whole vectors."""
    unit = threads * _VECTOR if most >= threads * _GRAIN else _GRAIN if most > _GRAIN else _VECTOR
    return most // unit * unit


def _cut(share: range, most: int, threads: int) -> Iterator[range]:
    even = _divide_up(len(share), _divide_up(len(share), max(most, 1)))
    most = _divide_up(even, _VECTOR) * _VECTOR
    while share:
        is_last = len(share) <= most and (threads == 1 or len(share) <= _GRAIN)
        length = len(share) if is_last else _without_leftovers(min(len(share), most), threads)
        yield share[:length]
        share = share[length:]


def slices(parameter: torch.Tensor, most_bytes: int, *, fused: bool) -> list[range]:
    """Ranges of its elements, in their order in memory, each of about `most_bytes` or less."""
    # The fused kernels share out whole vectors, and a GPU treats every element alike.
    threads = torch.get_num_threads() if parameter.is_cpu and not fused else 1
    whole, most = range(parameter.numel()), most_bytes // parameter.element_size()
    share = _divide_up(len(whole), min(threads, _divide_up(len(whole), _GRAIN)))
    shares = (whole[start : start + share] for start in whole[::share])
    return [each for own in shares for each in _cut(own, most, threads)]
