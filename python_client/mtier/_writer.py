"""Puts loaded values into a model's tensors: by assignment, or in place where only that is safe."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from mtier import _aliases, _copy_on_write, _graphs, _layout, _torch
from mtier._aliases import AliasGroup, ModelTensor
from mtier._load_recorder import Values
from mtier._replace import replace_data
from mtier.errors import MTierInvalidArgumentError

Step = Callable[[], None]


def _is_same_view(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one is other or (
        _aliases.memory_of(one) == _aliases.memory_of(other)
        and one.storage_offset() == other.storage_offset()
        and one.stride() == other.stride()
    )


def _check_ties_agree(values: Values, outcome: dict[ModelTensor, torch.Tensor]) -> None:
    for target, offered in values.items():
        result = outcome[target]
        for value in offered:
            if not (_is_same_view(value, result) or torch.equal(value.to(result), result)):
                raise MTierInvalidArgumentError(
                    f"{target.name!r} is tied to another tensor in the model, and differs from it "
                    "in the share. Build the model without the tie"
                )


def _check_not_in_ddp(target: ModelTensor, data: torch.Tensor) -> None:
    """DDP hooks the node that accumulates a gradient, which another dtype or device replaces."""
    own = target.tensor
    if (
        own.requires_grad
        and (own.dtype, own.device) != (data.dtype, data.device)
        and torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and _torch.use_count(own) > 1
    ):
        raise MTierInvalidArgumentError(
            f"{target.name!r} would become {data.dtype} on {data.device}, but DDP or a graph that "
            "awaits backward holds it. Pass copy=True, or attach before wrapping the model"
        )


def _check_accepts(target: ModelTensor, value: torch.Tensor) -> None:
    try:
        target.tensor.clone().copy_(value)
    except Exception as error:  # a subclass may raise anything
        raise MTierInvalidArgumentError(
            f"{target.name!r} is a {type(target.tensor).__name__}, and cannot take the share's "
            f"values ({error!r:.200}). Attach before converting the model"
        ) from error


def _write(values: dict[ModelTensor, torch.Tensor]) -> None:
    for target, value in values.items():
        if _aliases.is_strided(target.tensor) and _layout.overlaps_itself(target.tensor):
            _assign({target: value.to(target.tensor, copy=True)})
        else:
            with torch.inference_mode(target.tensor.is_inference()), torch.no_grad():
                target.tensor.copy_(value)


def _assign(data: dict[ModelTensor, torch.Tensor]) -> None:
    for target, new in data.items():
        if not (target.tensor.is_meta or _aliases.is_wrapper(new)):
            _torch.mark_written((target.tensor,))  # a backward pass that saved it must now fail
        target.tensor = replace_data(target.tensor, new, target.places)


class TensorWriter:
    """Serves one `ModelLoader.apply`."""

    def __init__(self, *, copy: bool, keeps_devices: bool) -> None:
        self._copy = copy
        self._keeps_devices = keeps_devices
        self._count_graphs = functools.cache(_graphs.count_on)
        #: By their memory, the offered tensors that a group of the model has taken.
        self.taken: dict[int, list[torch.Tensor]] = {}

    @torch.no_grad()
    def write_copies(self, aliases: AliasGroup, values: Values) -> None:
        """Writes the values at once, and takes none of the share's memory."""
        self.prepare(aliases, values, private=True)()

    def prepare(self, aliases: AliasGroup, values: Values, *, private: bool = False) -> Step:
        """Does all that can fail, and returns the step that writes. Run both without grad."""
        first = next(iter(values))
        own = first.tensor
        last = {target: offered[-1] for target, offered in values.items()}
        _check_ties_agree(values, last)
        if not _aliases.is_strided(own):
            _check_accepts(first, last[first])
        elif self._stays_in_place(first, last[first]):
            if len(last) > 1 and len({member.tensor.dtype for member in aliases.members}) == 1:
                _check_ties_agree(values, aliases.lay_out(last, lambda value: value))
            _copy_on_write.copy_views(member.tensor for member in aliases.members)
        else:
            placed = {target: self._placed(target.tensor, value) for target, value in last.items()}
            offered = [value for each in values.values() for value in each]
            take = torch.clone if private or self._copy else functools.partial(self._take, offered)
            data = aliases.lay_out(placed, take)
            if len(last) > 1:
                _check_ties_agree(values, data)
            for target, new in data.items():
                _check_not_in_ddp(target, new)
            return functools.partial(_assign, data)
        return functools.partial(_write, last)

    def _take(self, offered: list[torch.Tensor], value: torch.Tensor) -> torch.Tensor:
        """A tie in the share must not tie what the model keeps apart."""
        if self.taken.setdefault(_aliases.memory_of(value), offered) is offered:
            return value
        return value.clone()

    def _placed(self, own: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        if self._keeps_devices and not (own.is_meta or _aliases.is_wrapper(value)):
            value = value.to(own.device)
        return value.to(own.dtype) if self._copy else value

    def _stays_in_place(self, target: ModelTensor, value: torch.Tensor) -> bool:
        own = target.tensor
        if own.is_meta or _aliases.is_wrapper(value) or self._copy:
            return self._copy and not own.is_meta
        if own.is_cuda and self._count_graphs(own.device):
            user = "a captured CUDA graph may use"
        elif own.is_cpu and own.is_shared():  # type: ignore[no-untyped-call]
            user = "other processes may use"
        else:
            # cuDNN keeps a recurrent module's weights in one buffer.
            is_flat = own.is_cuda and any(isinstance(m, torch.nn.RNNBase) for m, _ in target.places)
            return is_flat and self._keeps_devices and value.dtype == own.dtype
        if value.dtype != own.dtype or not (self._keeps_devices or value.device == own.device):
            raise MTierInvalidArgumentError(
                f"{target.name!r} cannot become {value.dtype} on {value.device}, since {user} its "
                "memory. Pass copy=True"
            )
        return True
