"""Keeping a model's frozen weights in a bank or a share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from mtier import _aliases, _cuda, _graphs, _layout, _torch
from mtier._aliases import ModelTensor
from mtier._assign import ModelLoader
from mtier._replace import replace_data
from mtier.bank_info import BankRef, parse_size
from mtier.errors import MTierInvalidArgumentError
from mtier.remote import RemoteTensor
from mtier.sharing import attach_remote
from mtier.tensors import offload
from mtier.training import _guards, _pages, _staying, _storage
from mtier.training._fence import await_gpus
from mtier.training._paged import PagedTensor, paged_kind, storages_in
from mtier.training._pager import PagedStorage
from mtier.training._streamer import Streamer
from mtier.training.stats import TransferStats

# Below this, a vector is a bias or a norm's weight, and not worth a load of its own.
_LEAST_VECTOR = 1 << 20


def _tensors(model: nn.Module) -> list[ModelTensor]:
    """All that it holds, with each wrapper, such as a quantized weight, as its parts."""
    found: dict[int, ModelTensor] = {}
    _aliases.find(model, found)
    parts = {
        id(part): held if part is held.tensor else ModelTensor(part, held.name)
        for held in found.values()
        for part in _storage.parts(held.tensor)
    }
    return list(parts.values())


def _keep_kind(tensor: torch.Tensor, kind: type) -> None:
    if issubclass(kind, nn.Parameter) and kind is not nn.Parameter and type(tensor) is PagedTensor:
        tensor.__class__ = paged_kind(kind)
        del vars(tensor)[_torch.IS_PARAM]


def _make_paged(held: ModelTensor, paged: PagedStorage) -> None:
    kind = type(held.tensor)
    replace_data(held.tensor, PagedTensor.over(paged, held.tensor), held.places)
    _keep_kind(held.tensor, kind)


def _make_ordinary(streamer: Streamer, tensors: list[ModelTensor]) -> None:
    """Other views of them, such as those of an earlier `state_dict()`, stay views of them."""
    streamer.flush()
    for held in tensors:
        if isinstance(tensor := held.tensor, PagedTensor) and tensor.paged.pager is streamer:
            data = tensor.on(streamer.take(tensor.paged))
            if isinstance(tensor, nn.Parameter):
                data = _torch.make_subclass(tensor.kind, data)
            replace_data(tensor, data, held.places)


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
    """Of the middle one, since an embedding may be far larger than the rest."""
    sizes = [sum(p.size for p in storages_in(layer.parameters())) for layer in _layers(model)]
    sizes = sorted(filter(None, sizes))
    return sizes[len(sizes) // 2] if sizes else 1


class _StateDictHook:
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

    def __init__(self, model: nn.Module, streamer: Streamer, frozen: list[nn.Parameter]) -> None:
        self._model = model
        self._streamer = streamer
        self._frozen = frozen
        # TorchScript's modules refuse the call, though they run the hooks.
        register: Any = nn.Module.register_state_dict_post_hook
        self._hooks = [register(module, _StateDictHook()) for module in model.modules()]

    @property
    def stats(self) -> TransferStats:
        """What has been moved so far."""
        return self._streamer.stats

    @property
    def size(self) -> int:
        """The bytes of the weights that are streamed."""
        storages = storages_in(held.tensor for held in _tensors(self._model))
        return sum(paged.size for paged in storages if paged.pager is self._streamer)

    def restore(self) -> None:
        """Makes them ordinary parameters again. If it fails, the rest are still streamed."""
        with torch.inference_mode(False):
            _make_ordinary(self._streamer, _tensors(self._model))
        while self._hooks:
            self._hooks.pop().remove()
        while self._frozen:
            self._frozen.pop().requires_grad_()


class _Choice:
    """Which of a model's parameters are streamed."""

    def __init__(self, model: nn.Module, min_bytes: int, exclude: Any) -> None:
        excluded = list(exclude) if isinstance(exclude, (list, tuple, set)) else [exclude]
        if not all(isinstance(each, nn.Module) for each in (model, *excluded)):
            raise MTierInvalidArgumentError(
                "the model, and each that is excluded, must be a Module"
            )
        parameters = list(model.parameters())
        _guards.check_unparked(parameters)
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

    def asked_for(self) -> dict[str, torch.Tensor]:
        return {
            name: weight
            for name, weight in self._model.named_parameters()
            if self.is_frozen(weight)
            and id(weight) not in self._excluded
            and _storage.bytes_of(weight) >= self._min_bytes
            and (weight.dim() > 1 or _storage.bytes_of(weight) >= _LEAST_VECTOR)
        }

    def obstacle(self, weight: torch.Tensor) -> str | None:
        if id(weight) in self._recurrent:
            return "cuDNN needs a recurrent module's weights in one buffer"
        for part in _storage.parts(weight):
            if not isinstance(part, PagedTensor):
                if reason := _staying.obstacle(part):
                    return reason
                if type(part) is not torch.Tensor and not issubclass(type(part), nn.Parameter):
                    return f"its class, {type(part).__name__}, is no Parameter"
        return None

    def parts(self) -> list[torch.Tensor]:
        """Of the weights that are streamed."""
        weights = (weight for weight in self.asked_for().values() if not self.obstacle(weight))
        return [part for weight in weights for part in _storage.parts(weight)]

    def warn_of_the_rest(self) -> None:
        reasons = {}
        for name, weight in self.asked_for().items():
            held = any(paged.is_held() for paged in storages_in([weight]))
            if reason := self.obstacle(weight) or (_staying.VIEWED if held else None):
                reasons[name] = reason
        _staying.warn("offload_weights", self._model.modules(), reasons)


def _store(
    model: nn.Module, choice: _Choice, streamer: Streamer, device: torch.device | None
) -> None:
    """Stores all before it changes the model. Tensors that share a storage still do."""
    groups: dict[int, list[ModelTensor]] = {
        _torch.storage_key(storage): []
        for part in choice.parts()
        if (storage := _storage.of(part)) is not None
    }
    for held in _tensors(model):
        storage = _storage.of(held.tensor)
        if (
            storage is not None
            and _torch.storage_key(storage) in groups
            and choice.is_frozen(held.tensor)
        ):
            groups[_torch.storage_key(storage)].append(held)
    storage = None
    remotes = []
    try:
        for group in groups.values():
            remotes.append(offload(_storage.flat(group[0].tensor.untyped_storage()), streamer.bank))
    except BaseException:
        remotes.clear()  # or the traceback would hold their room
        raise
    for group, remote in zip(groups.values(), remotes):
        streamer.stats.offloaded_bytes += remote.size
        # A subclass has its own way to another device, which may quantize it.
        plain = all(held.places and type(held.tensor) in _layout.PLAIN_TYPES for held in group)
        moves = plain and device not in (None, remote.device)
        original = _storage.Weak(group[0].tensor.untyped_storage())
        paged = streamer.add(remote, device if moves and device else remote.device)
        for held in group:
            _make_paged(held, paged)
        if not moves and (viewed := original.get()) is not None:
            streamer.keep(paged, viewed)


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
    choice: _Choice,
    streamer: Streamer,
    name: str,
    *,
    device: torch.device,
    strict: bool,
) -> None:
    storages: dict[tuple[int, int], PagedStorage] = {}

    @functools.cache
    def page(remote: RemoteTensor) -> PagedTensor:
        paged = storages.setdefault((remote.offset, remote.size), streamer.add(remote, device))
        like = torch.empty_strided(remote.shape, remote.stride(), dtype=remote.dtype, device="meta")
        return PagedTensor.over(paged, like)

    state = _replace_remotes(page, attach_remote(name, device))
    kinds = [(parameter, type(parameter)) for parameter in model.parameters()]
    ModelLoader(model).apply(state, lambda tensor: strict and choice.is_frozen(tensor))
    for parameter, kind in kinds:
        _keep_kind(parameter, kind)
    streamed = set(storages_in(choice.parts()))
    _make_ordinary(
        streamer,
        [
            held
            for held in _tensors(model)
            if not (choice.is_frozen(held.tensor) and streamed & {*storages_in([held.tensor])})
        ],
    )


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
    _storage.require_recent_pytorch("offload_weights")
    if share is not None and bank_id is not None:
        raise MTierInvalidArgumentError("a share is in a bank already. Give share or bank_id")
    choice = _Choice(model, parse_size(min_bytes), exclude)
    ahead = None if ahead_bytes is None else parse_size(ahead_bytes)
    where = None if device is None else _cuda.resolve(device)
    if not unrelated_graphs:
        _graphs.check_none_on(p.device for p in model.parameters())
    await_gpus(p.device for p in model.parameters())  # any stream may be using them
    streamer = Streamer(bank_id)
    with torch.inference_mode(False):
        if share is not None:
            where = where or ModelLoader(model).sole_gpu() or _cuda.CPU
            _load_share(model, choice, streamer, share, device=where, strict=strict)
        elif names := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
            raise MTierInvalidArgumentError(
                f"{names[0]!r} is on meta. Load the weights, or name their share in share="
            )
        _store(model, choice, streamer, where)
        frozen = [p for p in model.parameters() if choice.freezes and p.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(False)
        if where is not None:
            with streamer.paging_results():
                model.to(where)
    streamer.expect(storages_in(model.parameters()))
    streamer.flush()
    streamer.window = _layer_bytes(model) if ahead is None else ahead
    _pages.give_back()
    choice.warn_of_the_rest()
    return OffloadedWeights(model, streamer, frozen)
