"""Moving a whole model out of memory for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from mtier import _aliases, _graphs, _layout, _torch
from mtier.bank_info import BankRef
from mtier.errors import MTierInvalidArgumentError
from mtier.remote import RemoteTensor
from mtier.tensors import offload_many, prefetch_many
from mtier.training import _guards, _pages, _staying, _storage
from mtier.training._fence import await_gpus
from mtier.training._paged import PagedTensor


class _View(NamedTuple):
    tensor: torch.Tensor
    place: tuple[torch.dtype, int, torch.Size, _layout.Strides]


class _Lot(NamedTuple):
    """One storage, and the tensors that were over it."""

    #: The storage itself if another tensor views it, through which it may still be written.
    source: RemoteTensor | _storage.Storage
    views: list[_View]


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
    """With all that keeps their memory: a subclass's parts, a view's base, a gradient."""
    _guards.check_unparked([value])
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
            storage = _storage.of(tensor)
            if storage is None or tensor.is_conj() or tensor.is_neg():
                continue
            if leads or _torch.storage_key(storage) in groups:
                groups.setdefault(_torch.storage_key(storage), {})[id(tensor)] = tensor
    for pager in pagers:
        pager.flush()
    listed = (list(group.values()) for group in groups.values())
    return [group for group in listed if not _staying.obstacle(group[0])]


def _weights_that_stay(models: list[nn.Module], viewed: set[int]) -> dict[str, str]:
    """`viewed` has the ids of parked tensors whose memory others view."""
    reasons = {}
    for name, weight in (pair for model in models for pair in model.named_parameters()):
        for part in _storage.parts(weight):
            if id(part) in viewed:
                reasons[name] = _staying.VIEWED
            elif not isinstance(part, (_guards.Guard, PagedTensor)):
                reasons[name] = _staying.obstacle(part) or ""
    return {name: reason for name, reason in reasons.items() if reason}


class Parked:
    """What `park` returns. As a context, it restores at the end."""

    def __init__(self, lots: list[_Lot], owners: list[Any]) -> None:
        self._lots = lots
        self._undo = undo = contextlib.ExitStack()
        tensors = [view.tensor for lot in lots for view in lot.views]
        originals = [_storage.Weak(lot.views[0].tensor.untyped_storage()) for lot in lots]
        try:
            _guards.guard_calls(owners, self._refuse, undo)
            # So a backward pass that saved them raises now, and works after the restore.
            counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
            for tensor in counted:
                undo.enter_context(_torch.preserving_version(tensor))
            _torch.mark_written(counted)
            for tensor in tensors:
                tensor.data = _storage.nothing_like(tensor)
                _guards.guard_tensor(tensor, undo)
        except BaseException:
            self._keep_viewed(originals)
            self.restore()
            raise
        self._keep_viewed(originals)

    def _keep_viewed(self, originals: list[_storage.Weak]) -> None:
        for number, original in enumerate(originals):
            if (storage := original.get()) is not None:
                self._lots[number] = self._lots[number]._replace(source=storage)
        self._size = sum(remote.size for remote in self._stored().values())

    def _stored(self) -> dict[int, RemoteTensor]:
        sources = enumerate(lot.source for lot in self._lots)
        return {number: source for number, source in sources if isinstance(source, RemoteTensor)}

    def _viewed(self) -> set[int]:
        kept = (lot for lot in self._lots if not isinstance(lot.source, RemoteTensor))
        return {id(view.tensor) for lot in kept for view in lot.views}

    @staticmethod
    def of(owner: nn.Module | Optimizer) -> Parked | None:
        """What `park` returned for a model or optimizer, while that is parked."""
        inner = _innermost(owner) if isinstance(owner, Optimizer) else owner
        guards = (getattr(hook, "__self__", None) for hook in _guards.first_hooks(inner))
        return next((guard for guard in guards if isinstance(guard, Parked)), None)

    @property
    def size(self) -> int:
        """The bytes freed. Memory that other tensors still view is not."""
        return self._size

    def restore(self) -> None:
        """Brings it all back. If that fails, all is still parked. A second call does nothing."""
        gone = self._stored()
        with torch.inference_mode(False):
            targets = {
                number: _pages.lasting_target(remote, remote.device)
                for number, remote in gone.items()
            }
        fetched = prefetch_many(gone, targets, reuse=True)
        with _torch.no_subclass_functions():
            for number, (source, views) in enumerate(self._lots):
                stored = isinstance(source, RemoteTensor)
                storage: Any = fetched[number].untyped_storage() if stored else source
                for tensor, place in views:
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data = _storage.view(storage, *place)
        self._undo.close()
        self._lots = []

    def __enter__(self) -> Parked:  # noqa: PYI034 (Self needs Python 3.11)
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def __reduce__(self) -> NoReturn:
        _guards.refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        _guards.refuse()


def _store(groups: list[list[torch.Tensor]], bank: BankRef) -> list[_Lot]:
    storages = [tensors[0].untyped_storage() for tensors in groups]
    remotes = offload_many(list(map(_storage.flat, storages)), bank)
    return [
        _Lot(
            remote,
            [_View(t, (t.dtype, int(t.storage_offset()), t.shape, t.stride())) for t in tensors],
        )
        for remote, tensors in zip(remotes, groups)
    ]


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
    _storage.require_recent_pytorch("park")
    models = _listed(model, nn.Module, "model")
    optimizers = list(map(_innermost, _listed(optimizer, Optimizer, "optimizer")))
    groups = _by_storage(models, optimizers)
    devices = {tensors[0].device for tensors in groups}
    if not unrelated_graphs:
        _graphs.check_none_on(devices)
    await_gpus(devices)  # any stream may be using them
    parked = Parked(_store(groups, bank_id), [*_modules(models), *optimizers])
    try:
        _staying.warn("park", _modules(models), _weights_that_stay(models, parked._viewed()))
        _pages.give_back()
    except BaseException:  # a Ctrl-C, or a warning that is made an error
        parked.restore()
        raise
    return parked
