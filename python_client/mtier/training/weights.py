"""Keeping a model's weights in a bank or a share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from mtier import _cuda, _layout
from mtier._aliases import ModelTensor
from mtier._assign import ModelLoader
from mtier.bank_info import BankRef, parse_size
from mtier.errors import MTierInvalidArgumentError
from mtier.remote import RemoteTensor
from mtier.sharing import attach_remote
from mtier.training import _memory, _parked_guards, _replicas, _unmovable
from mtier.training._gradient_pager import GradientPager
from mtier.training._paged_tensor import PagedTensor, storages_in
from mtier.training._pager import PagedStorage
from mtier.training._util import overriding, require_recent_pytorch
from mtier.training._weight_pager import UseOrder, WeightPager
from mtier.training._weight_store import (
    WeightSelection,
    hook_state_dicts,
    keep_kind,
    make_ordinary,
    store,
    tensors_of,
)
from mtier.training.stats import TransferStats


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its outermost lists of modules."""
    if isinstance(module, (nn.ModuleList, nn.Sequential)):
        for member in module:
            stacked = any(isinstance(each, nn.ModuleList) for each in member.modules())
            yield from _layers(member) if stacked else [member]
    else:
        for child in module.children():
            yield from _layers(child)


def _layer_bytes(model: nn.Module) -> int:
    """The median size of a layer, since an embedding may be far larger than the rest."""
    sizes = [sum(p.size for p in storages_in(layer.parameters())) for layer in _layers(model)]
    sizes = sorted(filter(None, sizes))
    return sizes[len(sizes) // 2] if sizes else 1


class OffloadedWeights:
    """What `offload_weights` returns. The weights stay offloaded without it."""

    def __init__(
        self,
        model: nn.Module,
        pager: WeightPager,
        gradients: GradientPager,
        frozen: list[nn.Parameter],
    ) -> None:
        self._model = model
        self._pager = pager
        self._frozen = frozen
        self._gradients = gradients
        self._hooks = hook_state_dicts(model)

    @property
    def stats(self) -> TransferStats:
        """What has been moved so far."""
        return self._pager.stats

    @property
    def size(self) -> int:
        """The bytes of the weights that are streamed."""
        storages = storages_in(entry.tensor for entry in tensors_of(self._model))
        return sum(paged.size for paged in storages if paged.pager is self._pager)

    def restore(self) -> None:
        """Makes them ordinary parameters again. If it fails, the rest are still streamed."""
        if _replicas.any_replicated(p for p in self._model.parameters() if storages_in([p])):
            raise MTierInvalidArgumentError(
                "DDP holds these trainable weights, and would no longer average their gradients. "
                "Delete the DDP wrapper, restore the weights, and then wrap the model again"
            )
        with torch.inference_mode(False):
            make_ordinary(self._pager, tensors_of(self._model))
            for parameter in self._gradients.parameters:
                self._gradients.stop(parameter)
        while self._hooks:
            self._hooks.pop().remove()
        while self._frozen:
            self._frozen.pop().requires_grad_()


def _excluded(model: nn.Module, exclude: Any) -> set[int]:
    modules = list(exclude) if isinstance(exclude, (list, tuple, set)) else [exclude]
    if not all(isinstance(each, nn.Module) for each in (model, *modules)):
        raise MTierInvalidArgumentError("the model, and each that is excluded, must be a Module")
    return {id(p) for module in modules for p in module.parameters()}


def _check(model: nn.Module, *, trainable: bool) -> None:
    parameters = list(model.parameters())
    _parked_guards.check_unparked(parameters)
    if storages_in(parameters):
        raise MTierInvalidArgumentError("this model's weights are offloaded already")
    if any(map(_layout.is_distributed, parameters)):
        raise MTierInvalidArgumentError(
            "this model is sharded, and FSDP gathers its weights itself. Use its own "
            "CPUOffloadPolicy, or offload an unsharded model under DDP"
        )
    if trainable and _replicas.any_replicated(parameters):
        raise MTierInvalidArgumentError(
            "DDP holds this model's trainable weights, and would no longer average their "
            "gradients. Call offload_weights before you wrap the model"
        )
    if not trainable and model.training and all(p.requires_grad for p in parameters):
        raise MTierInvalidArgumentError(
            "no parameter is frozen, and only frozen ones are offloaded. For inference call "
            "model.eval(); for training, pass trainable=True"
        )


def _replace_remotes(change: Callable[[RemoteTensor], object], value: Any) -> Any:
    """Dicts and lists are changed in place, so they keep their kinds and attributes."""
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            value[key] = _replace_remotes(change, value[key])
    elif isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple.__new__(type(value), (_replace_remotes(change, item) for item in value))
    return change(value) if isinstance(value, RemoteTensor) else value


def _load_share(
    model: nn.Module,
    selection: WeightSelection,
    may_page: Callable[[torch.Tensor], bool],
    pager: WeightPager,
    name: str,
    *,
    device: torch.device,
    strict: bool,
) -> None:
    storages: dict[tuple[int, int], PagedStorage] = {}

    @functools.cache
    def page(remote: RemoteTensor) -> PagedTensor:
        paged = storages.setdefault((remote.offset, remote.size), pager.add(remote, device))
        like = torch.empty_strided(remote.shape, remote.stride(), dtype=remote.dtype, device="meta")
        return PagedTensor.over(paged, like)

    state = _replace_remotes(page, attach_remote(name, device))
    kinds = [(parameter, type(parameter)) for parameter in model.parameters()]
    ModelLoader(model).apply(state, lambda tensor: strict and may_page(tensor))
    for parameter, kind in kinds:
        keep_kind(parameter, kind)
    streamed = set(storages_in(selection.weights()))

    def stays(entry: ModelTensor) -> bool:
        return not may_page(entry.tensor) or streamed.isdisjoint(storages_in([entry.tensor]))

    make_ordinary(pager, list(filter(stays, tensors_of(model))))


def offload_weights(
    model: nn.Module,
    bank_id: BankRef = None,
    *,
    trainable: bool = False,
    share: str | None = None,
    strict: bool = True,
    device: _cuda.DeviceRef | None = None,
    min_bytes: int | str = 0,
    ahead_bytes: int | str | None = None,
    exclude: nn.Module | Iterable[nn.Module] = (),
    unrelated_graphs: bool = False,
) -> OffloadedWeights:
    """Keeps a model's frozen weights in a bank, and loads each just ahead of forward and backward.

    The results are the same, bit for bit. Vectors, such as biases, stay. If
    nothing is frozen and the model is in eval mode, this freezes all of it until `restore()`.

    Args:
        model: It is changed in place. If the bank has no room, it is not changed.
        bank_id: As for `offload`.
        trainable: Keep the weights that learn in the bank too, with their gradients. Nothing is
            then frozen for you.
        share: Stream from this published model instead. `model` may then be on meta.
        strict: Raise, and change nothing, if the share lacks a frozen weight or a buffer.
        device: Where the model is to run, if not where it is. What stays is moved there.
        min_bytes: Smaller weights stay.
        ahead_bytes: How far ahead to load. By default, one layer.
        exclude: Modules whose weights stay, such as those that give them to custom kernels.
        unrelated_graphs: As for `park`.
    """
    require_recent_pytorch("offload_weights")
    if share is not None and bank_id is not None:
        raise MTierInvalidArgumentError("a share is in a bank already. Give share or bank_id")
    excluded = _excluded(model, exclude)
    _check(model, trainable=trainable)
    # With nothing frozen, a model in eval mode is taken to be for inference.
    freezes = not trainable and all(p.requires_grad for p in model.parameters())

    def may_page(tensor: torch.Tensor) -> bool:
        return trainable or freezes or not tensor.requires_grad

    selection = WeightSelection(
        model, lambda weight: may_page(weight) and id(weight) not in excluded, parse_size(min_bytes)
    )
    ahead = None if ahead_bytes is None else parse_size(ahead_bytes)
    where = None if device is None else _cuda.resolve(device)
    _unmovable.await_gpus({p.device for p in model.parameters()}, unrelated_graphs=unrelated_graphs)
    pager = WeightPager(bank_id)
    with torch.inference_mode(False):
        if share is not None:
            where = where or ModelLoader(model).sole_gpu() or _cuda.CPU
            _load_share(model, selection, may_page, pager, share, device=where, strict=strict)
        elif names := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
            raise MTierInvalidArgumentError(
                f"{names[0]!r} is on meta. Load the weights, or name their share in share="
            )
        store(model, selection.weights(), may_page, pager, where)
        frozen = [p for p in model.parameters() if freezes and p.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(False)
        if where is not None:
            with overriding(pager, pages_results=True):
                model.to(where)
    pager.order = UseOrder(storages_in(model.parameters()))
    pager.flush()
    pager.window = _layer_bytes(model) if ahead is None else ahead
    gradients = GradientPager(bank_id, pager.stats)
    if trainable:
        pager.behind = gradients.behind = gradients.window = pager.window
        for place, parameter in enumerate(model.parameters()):
            if parameter.requires_grad and storages_in([parameter]):
                gradients.start(parameter, place)
        gradients.flush()
    _memory.empty_caches()
    _unmovable.warn("offload_weights", model.modules(), selection.reasons_to_stay())
    return OffloadedWeights(model, pager, gradients, frozen)
