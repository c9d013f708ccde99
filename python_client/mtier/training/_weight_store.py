"""Makes a model's weights paged tensors, and ordinary ones again."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.autograd import graph
from torch.utils.hooks import RemovableHandle

from mtier import _aliases, _layout, _torch
from mtier._aliases import ModelTensor
from mtier._replace import replace_data
from mtier.errors import MTierInvalidArgumentError
from mtier.tensors import offload_many
from mtier.training import _storage, _unmovable
from mtier.training._paged_tensor import PagedTensor, paged_kind, storages_in
from mtier.training._weight_pager import WeightPager

# Below this, a vector is a bias or a norm's weight, and not worth a load of its own.
_LEAST_VECTOR = 1 << 20
# A parameter is held by its Python object, and by the node that accumulates its gradient.
_OWN_USES = 2


def tensors_of(model: nn.Module) -> list[ModelTensor]:
    """All its tensors. A wrapper, such as a quantized weight, is replaced by its inner tensors."""
    found: dict[int, ModelTensor] = {}
    _aliases.find(model, found)
    parts = {
        id(part): entry if part is entry.tensor else ModelTensor(part, entry.name)
        for entry in found.values()
        for part in _storage.parts(entry.tensor)
    }
    return list(parts.values())


def keep_kind(tensor: torch.Tensor, kind: type) -> None:
    """Makes a paged tensor an instance of the Parameter subclass that it was."""
    if issubclass(kind, nn.Parameter) and kind is not nn.Parameter and type(tensor) is PagedTensor:
        tensor.__class__ = paged_kind(kind)
        del vars(tensor)[_torch.IS_PARAM]


def is_hooked(weight: torch.Tensor) -> bool:
    """Whether Python holds the node that accumulates its gradient, as Horovod and Megatron do."""
    if not (weight.requires_grad and weight.is_leaf) or _torch.use_count(weight) < _OWN_USES:
        return False
    with torch.inference_mode(False):
        node, alone = graph.get_gradient_edge(weight).node, object()
    return sys.getrefcount(node) > sys.getrefcount(alone)


def _check_unhooked(entries: Iterable[ModelTensor]) -> None:
    """A weight that moves gets another node, which would not have the hooks."""
    for entry in entries:
        if is_hooked(entry.tensor):
            raise MTierInvalidArgumentError(
                f"{entry.name!r:.200} cannot move to or from a bank, because a library holds its "
                "gradient accumulator, and would stop getting its gradient. Remove that wrapper"
            )


def _pass_on(tensor: torch.Tensor, gradients: tuple[torch.Tensor | None]) -> tuple[None]:
    if tensor.requires_grad:
        graph.get_gradient_edge(tensor).node(*gradients)  # type: ignore[operator]
    return (None,)


def _replace(entry: ModelTensor, data: torch.Tensor) -> None:
    """A graph may live on. It holds what the weight was, whose gradient must reach the weight."""
    tensor = entry.tensor
    if tensor.is_inference() or data.is_inference():
        replace_data(tensor, data, entry.places)
        return
    learns = tensor.requires_grad and tensor.is_leaf
    accumulator: Any = graph.get_gradient_edge(tensor).node if learns else None
    version, is_saved = _torch.version(tensor), _torch.use_count(tensor) > _OWN_USES
    replace_data(tensor, data, entry.places)
    _torch.set_version(tensor, version)
    if learns:
        accumulator.register_prehook(functools.partial(_pass_on, tensor))
        old = accumulator.variable
        old.grad = None
        setattr(old, _torch.POST_ACCUMULATE_HOOKS, {})
        if not is_saved:
            old.data = _storage.nothing_like(old)


def store(
    model: nn.Module,
    weights: Iterable[torch.Tensor],
    may_page: Callable[[torch.Tensor], bool],
    pager: WeightPager,
    device: torch.device | None,
) -> None:
    """Pages the weights, and their aliases that `may_page`. Nothing changes if one fails."""
    keys = (_storage.key_of(part) for weight in weights for part in _storage.parts(weight))
    groups: dict[int, list[ModelTensor]] = {key: [] for key in keys if key}
    for entry in tensors_of(model):
        if (key := _storage.key_of(entry.tensor)) in groups and may_page(entry.tensor):
            groups[key].append(entry)
    _check_unhooked(entry for group in groups.values() for entry in group)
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
            _replace(entry, PagedTensor.over(paged, entry.tensor))
            keep_kind(entry.tensor, kind)
        if not moves and (viewed := original.get()) is not None:
            pager.set_memory(paged, viewed)


def make_ordinary(pager: WeightPager, tensors: list[ModelTensor]) -> None:
    """Loads them for good. Views of them, as in an earlier `state_dict()`, stay views of them."""
    _check_unhooked(entry for entry in tensors if isinstance(entry.tensor, PagedTensor))
    pager.flush()
    for entry in tensors:
        if isinstance(tensor := entry.tensor, PagedTensor) and tensor.paged.pager is pager:
            data = tensor.on(pager.take(tensor.paged))
            if isinstance(tensor, nn.Parameter):
                data = _torch.make_subclass(tensor.kind, data)
            _replace(entry, data)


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


def hook_state_dicts(model: nn.Module) -> list[RemovableHandle]:
    # TorchScript's modules refuse the call, though they run the hooks.
    register: Any = nn.Module.register_state_dict_post_hook
    return [register(module, _StateDictHook()) for module in model.modules()]


class WeightSelection:
    """Which of the `wanted` parameters of a model are worth streaming, and can be streamed."""

    def __init__(
        self, model: nn.Module, wanted: Callable[[torch.Tensor], bool], min_bytes: int = 0
    ) -> None:
        self._model = model
        self._wanted = wanted
        self._min_bytes = max(min_bytes, 1)
        recurrent = (module for module in model.modules() if isinstance(module, nn.RNNBase))
        self._recurrent = {id(p) for module in recurrent for p in module.parameters()}

    def _asked_for(self) -> dict[str, torch.Tensor]:
        return {
            name: weight
            for name, weight in self._model.named_parameters()
            if not _aliases.is_lazy(weight)
            and self._wanted(weight)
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

    def weights(self) -> list[torch.Tensor]:
        obstacles = _unmovable.Obstacles()
        return [each for each in self._asked_for().values() if not self._obstacle(each, obstacles)]

    def reasons_to_stay(self) -> dict[str, str]:
        reasons, obstacles = {}, _unmovable.Obstacles()
        for name, weight in self._asked_for().items():
            viewed = any(paged.is_held() for paged in storages_in([weight]))
            if reason := self._obstacle(weight, obstacles) or (
                _unmovable.VIEWED if viewed else None
            ):
                reasons[name] = reason
        return reasons
