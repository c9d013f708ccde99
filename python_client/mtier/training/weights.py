"""Keeping a model's frozen weights in a bank or a share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from mtier import _aliases, _cuda, _layout, _torch
from mtier._aliases import ModelTensor
from mtier._assign import ModelLoader
from mtier._replace import replace_data
from mtier.bank_info import BankRef, parse_size
from mtier.errors import MTierInvalidArgumentError
from mtier.remote import RemoteTensor
from mtier.sharing import attach_remote
from mtier.tensors import offload_many
from mtier.training import _memory, _parked_guards, _storage, _unmovable
from mtier.training._paged_tensor import PagedTensor, paged_kind, storages_in
from mtier.training._pager import PagedStorage
from mtier.training._util import overriding, require_recent_pytorch
from mtier.training._weight_pager import UseOrder, WeightPager
from mtier.training.stats import TransferStats

# Below this, a vector is a bias or a norm's weight, and not worth a load of its own.
_LEAST_VECTOR = 1 << 20


def _tensors(model: nn.Module) -> list[ModelTensor]:
    """All its tensors. A wrapper, such as a quantized weight, is replaced by its inner tensors."""
    found: dict[int, ModelTensor] = {}
    _aliases.find(model, found)
    parts = {
        id(part): entry if part is entry.tensor else ModelTensor(part, entry.name)
        for entry in found.values()
        for part in _storage.parts(entry.tensor)
    }
    return list(parts.values())


def _keep_kind(tensor: torch.Tensor, kind: type) -> None:
    """Makes a paged tensor an instance of the Parameter subclass that it was."""
    if issubclass(kind, nn.Parameter) and kind is not nn.Parameter and type(tensor) is PagedTensor:
        tensor.__class__ = paged_kind(kind)
        del vars(tensor)[_torch.IS_PARAM]


def _make_ordinary(pager: WeightPager, tensors: list[ModelTensor]) -> None:
    """Loads them for good. Views of them, as in an earlier `state_dict()`, stay views of them."""
    pager.flush()
    for entry in tensors:
        if isinstance(tensor := entry.tensor, PagedTensor) and tensor.paged.pager is pager:
            data = tensor.on(pager.take(tensor.paged))
            if isinstance(tensor, nn.Parameter):
                data = _torch.make_subclass(tensor.kind, data)
            replace_data(tensor, data, entry.places)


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


class _StateDictHook:
    """Marks the paged tensors of a `state_dict()`, so that saving them loads none."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        for name in (*_torch.parameters(module).keys(), *_torch.buffers(module).keys()):
            value = state.get(prefix + name)
            if isinstance(value, PagedTensor) and value is not getattr(module, name):
                state[prefix + name] = value.for_state_dict()

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved model loads without mtier, with a hook that does nothing."""
        return getattr, (contextlib.nullcontext(), "__exit__")


class OffloadedWeights:
    """What `offload_weights` returns. The weights stay offloaded without it."""

    def __init__(self, model: nn.Module, pager: WeightPager, frozen: list[nn.Parameter]) -> None:
        self._model = model
        self._pager = pager
        self._frozen = frozen
        # TorchScript's modules refuse the call, though they run the hooks.
        register: Any = nn.Module.register_state_dict_post_hook
        self._hooks = [register(module, _StateDictHook()) for module in model.modules()]

    @property
    def stats(self) -> TransferStats:
        """What has been moved so far."""
        return self._pager.stats

    @property
    def size(self) -> int:
        """The bytes of the weights that are streamed."""
        storages = storages_in(entry.tensor for entry in _tensors(self._model))
        return sum(paged.size for paged in storages if paged.pager is self._pager)

    def restore(self) -> None:
        """Makes them ordinary parameters again. If it fails, the rest are still streamed."""
        with torch.inference_mode(False):
            _make_ordinary(self._pager, _tensors(self._model))
        while self._hooks:
            self._hooks.pop().remove()
        while self._frozen:
            self._frozen.pop().requires_grad_()


class _WeightSelection:
    """Which of a model's parameters are streamed."""

    def __init__(self, model: nn.Module, min_bytes: int, exclude: Any) -> None:
        excluded = list(exclude) if isinstance(exclude, (list, tuple, set)) else [exclude]
        if not all(isinstance(each, nn.Module) for each in (model, *excluded)):
            raise MTierInvalidArgumentError(
                "the model, and each that is excluded, must be a Module"
            )
        parameters = list(model.parameters())
        _parked_guards.check_unparked(parameters)
        if storages_in(parameters):
            raise MTierInvalidArgumentError("this model's weights are offloaded already")
        if any(map(_layout.is_distributed, parameters)):
            raise MTierInvalidArgumentError(
                "this model is sharded, and FSDP gathers its weights itself. Use its own "
                "CPUOffloadPolicy, or offload an unsharded model under DDP"
            )
        #: With nothing frozen, a model in eval mode is taken to be for inference.
        self.freezes = all(parameter.requires_grad for parameter in parameters)
        if self.freezes and model.training:
            raise MTierInvalidArgumentError(
                "no parameter is frozen, and only frozen ones are offloaded. For inference call "
                "model.eval(); for training, requires_grad_(False) on those that do not learn"
            )
        self._model = model
        self._min_bytes = max(min_bytes, 1)
        self._excluded = {id(p) for module in excluded for p in module.parameters()}
        recurrent = (module for module in model.modules() if isinstance(module, nn.RNNBase))
        self._recurrent = {id(p) for module in recurrent for p in module.parameters()}

    def is_frozen(self, weight: torch.Tensor) -> bool:
        return self.freezes or not weight.requires_grad

    def _asked_for(self) -> dict[str, torch.Tensor]:
        return {
            name: weight
            for name, weight in self._model.named_parameters()
            if self.is_frozen(weight)
            and id(weight) not in self._excluded
            and _storage.bytes_of(weight) >= self._min_bytes
            and (weight.dim() > 1 or _storage.bytes_of(weight) >= _LEAST_VECTOR)
        }

    def _obstacle(self, weight: torch.Tensor, obstacles: _unmovable.Obstacles) -> str | None:
        if id(weight) in self._recurrent:
            return "cuDNN needs a recurrent module's weights in one buffer"
        for part in _storage.parts(weight):
            if not isinstance(part, PagedTensor):
                if reason := obstacles.of(part):
                    return reason
                if type(part) is not torch.Tensor and not issubclass(type(part), nn.Parameter):
                    return f"its class, {type(part).__name__}, is no Parameter"
        return None

    def parts(self) -> list[torch.Tensor]:
        """The plain or paged tensors of which the streamed weights are made."""
        obstacles = _unmovable.Obstacles()
        weights = (
            each for each in self._asked_for().values() if not self._obstacle(each, obstacles)
        )
        return [part for weight in weights for part in _storage.parts(weight)]

    def reasons_to_stay(self) -> dict[str, str]:
        reasons, obstacles = {}, _unmovable.Obstacles()
        for name, weight in self._asked_for().items():
            viewed = any(paged.is_held() for paged in storages_in([weight]))
            if reason := self._obstacle(weight, obstacles) or (
                _unmovable.VIEWED if viewed else None
            ):
                reasons[name] = reason
        return reasons


def _store(
    model: nn.Module, selection: _WeightSelection, pager: WeightPager, device: torch.device | None
) -> None:
    """Changes the model only once every weight is stored. Ties are kept."""
    keys = filter(None, map(_storage.key_of, selection.parts()))
    groups: dict[int, list[ModelTensor]] = {key: [] for key in keys}
    for entry in _tensors(model):
        if (key := _storage.key_of(entry.tensor)) in groups and selection.is_frozen(entry.tensor):
            groups[key].append(entry)
    flats = (_storage.flat(group[0].tensor.untyped_storage()) for group in groups.values())
    remotes = offload_many(flats, pager.bank)
    for group, remote in zip(groups.values(), remotes):
        pager.stats.offloaded_bytes += remote.size
        # A subclass has its own way to another device, which may quantize it.
        plain = all(entry.places and type(entry.tensor) in _layout.PLAIN_TYPES for entry in group)
        moves = plain and device not in (None, remote.device)
        original = _storage.WeakStorage(group[0].tensor.untyped_storage())
        paged = pager.add(remote, device if moves and device else remote.device)
        for entry in group:
            kind = type(entry.tensor)
            replace_data(entry.tensor, PagedTensor.over(paged, entry.tensor), entry.places)
            _keep_kind(entry.tensor, kind)
        if not moves and (viewed := original.get()) is not None:
            pager.set_memory(paged, viewed)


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
    selection: _WeightSelection,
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
    ModelLoader(model).apply(state, lambda tensor: strict and selection.is_frozen(tensor))
    for parameter, kind in kinds:
        _keep_kind(parameter, kind)
    streamed = set(storages_in(selection.parts()))

    def stays(entry: ModelTensor) -> bool:
        return not selection.is_frozen(entry.tensor) or streamed.isdisjoint(
            storages_in([entry.tensor])
        )

    _make_ordinary(pager, list(filter(stays, _tensors(model))))


def offload_weights(
    model: nn.Module,
    bank_id: BankRef = None,
    *,
    share: str | None = None,
    strict: bool = True,
    device: _cuda.DeviceRef | None = None,
    min_bytes: int | str = 0,
    ahead_bytes: int | str | None = None,
    exclude: nn.Module | Iterable[nn.Module] = (),
    unrelated_graphs: bool = False,
) -> OffloadedWeights:
    """Keeps a model's frozen weights in a bank, and loads each just ahead of forward and backward.

    The results are the same, bit for bit. Vectors, such as biases, and all that learns stay. If
    nothing is frozen and the model is in eval mode, this freezes all of it until `restore()`.

    Args:
        model: It is changed in place. If the bank has no room, it is not changed.
        bank_id: As for `offload`.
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
    selection = _WeightSelection(model, parse_size(min_bytes), exclude)
    ahead = None if ahead_bytes is None else parse_size(ahead_bytes)
    where = None if device is None else _cuda.resolve(device)
    _unmovable.await_gpus({p.device for p in model.parameters()}, unrelated_graphs=unrelated_graphs)
    pager = WeightPager(bank_id)
    with torch.inference_mode(False):
        if share is not None:
            where = where or ModelLoader(model).sole_gpu() or _cuda.CPU
            _load_share(model, selection, pager, share, device=where, strict=strict)
        elif names := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
            raise MTierInvalidArgumentError(
                f"{names[0]!r} is on meta. Load the weights, or name their share in share="
            )
        _store(model, selection, pager, where)
        frozen = [p for p in model.parameters() if selection.freezes and p.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(False)
        if where is not None:
            with overriding(pager, pages_results=True):
                model.to(where)
    pager.order = UseOrder(storages_in(model.parameters()))
    pager.flush()
    pager.window = _layer_bytes(model) if ahead is None else ahead
    _memory.empty_caches()
    _unmovable.warn("offload_weights", model.modules(), selection.reasons_to_stay())
    return OffloadedWeights(model, pager, frozen)
