"""Moving a whole model out of memory for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from mtier import _aliases, _torch
from mtier.bank_info import BankRef
from mtier.errors import MTierInvalidArgumentError
from mtier.tensors import offload_many, prefetch_many
from mtier.training import _memory, _parked_guards, _storage, _unmovable
from mtier.training._paged_tensor import PagedTensor
from mtier.training._storage import Storage, View, WeakStorage
from mtier.training._util import require_recent_pytorch


def _listed(given: Any, kind: type, name: str) -> list[Any]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, kind) else [given]
    if not all(item is None or isinstance(item, kind) for item in items):
        raise MTierInvalidArgumentError(
            f"{name} is a {type(given).__name__}. Give a {kind.__name__}, a list of them, or None"
        )
    return [item for item in items if item is not None]


def _innermost(optimizer: Optimizer) -> Optimizer:
    inner = vars(optimizer).get("optimizer")
    return _innermost(inner) if isinstance(inner, Optimizer) else optimizer


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Also yields what else keeps their memory: a subclass's parts, a view's base, a gradient."""
    _parked_guards.check_unparked([value])
    if isinstance(value, (dict, list, tuple)):
        # Past any override, which would load the state of an OffloadOptimizer.
        for item in dict.values(value) if isinstance(value, dict) else value:
            yield from _tensors_in(item)
    elif isinstance(value, torch.Tensor):
        yield value
        yield from _tensors_in(
            [_storage.wrapped(value), _torch.base(value), value.grad if value.is_leaf else None]
        )


def _modules(models: list[nn.Module]) -> list[nn.Module]:
    return list({id(module): module for each in models for module in each.modules()}.values())


def _by_storage(models: list[nn.Module], optimizers: list[Optimizer]) -> list[list[torch.Tensor]]:
    """The tensors to park, grouped by storage. A model's other attributes only join groups."""
    modules = _modules(models)
    own: list[Any] = [_torch.fsdp_flat_shards(module) for module in modules]
    own += [[*module.parameters(False), *module.buffers(False)] for module in modules]
    own += [(each.state, [group["params"] for group in each.param_groups]) for each in optimizers]
    found: dict[int, _aliases.ModelTensor] = {}
    for model in models:
        _aliases.find(model, found)
    others = [held.tensor for held in found.values()]
    groups: dict[int, dict[int, torch.Tensor]] = {}
    pagers = set()
    for tensors, leads in ((own, True), (others, False)):
        for tensor in _tensors_in(tensors):
            if isinstance(tensor, PagedTensor):
                pagers.add(tensor.paged.pager)
            key = None if tensor.is_conj() or tensor.is_neg() else _storage.key_of(tensor)
            if key is not None and (leads or key in groups):
                groups.setdefault(key, {})[id(tensor)] = tensor
    for pager in pagers:
        pager.flush()
    obstacles, listed = _unmovable.Obstacles(), (list(group.values()) for group in groups.values())
    return [group for group in listed if not obstacles.of(group[0])]


class Parked:
    """What `park` returns. As a context, it restores at the end."""

    def __init__(self, groups: list[list[torch.Tensor]], owners: list[Any], bank: BankRef) -> None:
        """Each group is the tensors over one storage. The dicts are by the number of the group."""
        flats = (_storage.flat(group[0].untyped_storage()) for group in groups)
        self._remotes = dict(enumerate(offload_many(flats, bank)))
        #: The storages that other tensors still view, and so may write.
        self._viewed: dict[int, Storage] = {}
        self._groups = [[(tensor, View.of(tensor)) for tensor in group] for group in groups]
        self._undo = contextlib.ExitStack()
        originals = [WeakStorage(group[0].untyped_storage()) for group in groups]
        try:
            try:
                self._empty([tensor for group in groups for tensor in group], owners)
            finally:
                for number, original in enumerate(originals):
                    if (storage := original.get()) is not None:
                        self._viewed[number] = storage
                        del self._remotes[number]
        except BaseException:
            self.restore()
            raise
        self._size = sum(remote.size for remote in self._remotes.values())

    def _empty(self, tensors: list[torch.Tensor], owners: list[Any]) -> None:
        _parked_guards.guard_calls(owners, self._refuse, self._undo)
        # A backward pass that saved them raises while they are parked, and works afterwards.
        counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
        for tensor in counted:
            self._undo.enter_context(_torch.preserving_version(tensor))
        _torch.mark_written(counted)
        for tensor in tensors:
            tensor.data = _storage.nothing_like(tensor)
            _parked_guards.guard_tensor(tensor, self._undo)

    def _reasons_to_stay(self, models: list[nn.Module]) -> dict[str, str]:
        """By name, why each weight whose memory was not freed has stayed."""
        viewed = {id(tensor) for number in self._viewed for tensor, _ in self._groups[number]}
        reasons, obstacles = {}, _unmovable.Obstacles()
        for name, weight in (pair for model in models for pair in model.named_parameters()):
            for part in _storage.parts(weight):
                moved = isinstance(part, (_parked_guards.ParkedTensor, PagedTensor))
                if id(part) in viewed:
                    reasons[name] = _unmovable.VIEWED
                elif not moved and (reason := obstacles.of(part)):
                    reasons[name] = reason
        return reasons

    @staticmethod
    def of(owner: nn.Module | Optimizer) -> Parked | None:
        """What `park` returned for a model or optimizer, while that is parked."""
        inner = _innermost(owner) if isinstance(owner, Optimizer) else owner
        hooks = (hook for each in _torch.pre_hooks(inner) for hook in each.values())
        guards = (getattr(hook, "__self__", None) for hook in hooks)
        return next((guard for guard in guards if isinstance(guard, Parked)), None)

    @property
    def size(self) -> int:
        """The bytes freed. Memory that other tensors still view is not."""
        return self._size

    def restore(self) -> None:
        """Brings it all back. If that fails, all is still parked. A second call does nothing."""
        with torch.inference_mode(False):
            targets = {n: _memory.lasting_target(r, r.device) for n, r in self._remotes.items()}
        prefetch_many(self._remotes, targets, reuse=True)
        storages = {n: target.untyped_storage() for n, target in targets.items()} | self._viewed
        with _torch.no_subclass_functions():
            for number, group in enumerate(self._groups):
                for tensor, view in group:
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data = view.on(storages[number])
        self._undo.close()
        self._groups, self._remotes, self._viewed = [], {}, {}

    def __enter__(self) -> Parked:  # noqa: PYI034 (Self needs Python 3.11)
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def __reduce__(self) -> NoReturn:
        _parked_guards.refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        _parked_guards.refuse()


def park(
    model: nn.Module | Iterable[nn.Module] | None,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    bank_id: BankRef = None,
    *,
    unrelated_graphs: bool = False,
) -> Parked:
    """Moves parameters, buffers, gradients and optimizer state to a bank, until `restore()`.

    Every tensor stays the object that it is, and ties are kept. Meanwhile forward, `step` and
    `state_dict` raise. If the bank has no room, this raises and nothing has changed.

    Args:
        model: A module, a list of them, or None.
        optimizer: An optimizer, a list of them, or None. Its parameters are parked too.
        bank_id: As for `offload`.
        unrelated_graphs: No CUDA graph that will be replayed uses these tensors. They come back at
            other addresses, so without this it raises if their GPU has any graph.
    """
    require_recent_pytorch("park")
    models = _listed(model, nn.Module, "model")
    optimizers = list(map(_innermost, _listed(optimizer, Optimizer, "optimizer")))
    groups = _by_storage(models, optimizers)
    _unmovable.await_gpus({group[0].device for group in groups}, unrelated_graphs=unrelated_graphs)
    parked = Parked(groups, [*_modules(models), *optimizers], bank_id)
    try:
        _unmovable.warn("park", _modules(models), parked._reasons_to_stay(models))
        _memory.empty_caches()
    except BaseException:  # a Ctrl-C, or a warning that is made an error
        parked.restore()
        raise
    return parked
