"""Giving a module the tensors of a share in place of its own."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from mtier import _aliases, _layout, _torch
from mtier._aliases import Aliases, Held, Slot, is_strided
from mtier._loading import Loading, has_loading_logic
from mtier._writer import Writer
from mtier.errors import MTierError, MTierInvalidArgumentError

T = TypeVar("T")

_MOST_NAMED = 5

Required = Callable[[torch.Tensor], bool]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"{name!r:.120}" for name in names[:_MOST_NAMED]) + more


def _extra_part(longer: list[str], shorter: list[str]) -> str | None:
    """What a wrapper, such as torch.compile's or an adapter's, has added to one side's names."""
    wanted = set(shorter)
    for name in longer[:100]:
        parts = name.split(".")[:32]
        for start, end in itertools.combinations(range(len(parts)), 2):
            if ".".join(parts[:start] + parts[end:]) in wanted:
                return ".".join(parts[start:end]) + "."
    return None


def _mismatch(missing: list[str], unused: list[str], why: str) -> MTierInvalidArgumentError:
    text = f"the share has nothing for {_some(missing)}, which would be left {why}"
    if unused:
        text += f"; it has {_some(unused)}, which the model lacks"
    if part := _extra_part(missing, unused):
        remedy = f"The model's names have {part!r:.120} and the share's do not. Attach before "
        remedy += "wrapping the model, or into the module inside"
    elif part := _extra_part(unused, missing):
        remedy = f"The share's names have {part!r:.120} and the model's do not. Publish the module "
        remedy += "inside the wrapper, or wrap this one too"
    elif why == "on meta":
        remedy = "Publish the whole module, or give those tensors values first"
    else:
        remedy = "Publish a module that is built like this one. To keep only some tensors as they "
        remedy += "are, such as adapters, pass strict=False"
    return MTierInvalidArgumentError(f"{text}. {remedy}")


def _is_saved(slot: Slot) -> bool:
    """Whether `state_dict` has it."""
    owner, attribute, _ = slot
    return attribute in _torch.parameters(owner) or (
        attribute in _torch.buffers(owner) and attribute not in _torch.unsaved_buffers(owner)
    )


def _is_recomputed(slot: Slot) -> bool:
    """As weight_norm and pruning compute `weight` before each forward pass."""
    return slot.attribute in vars(slot.owner) and bool(
        getattr(slot.owner, _torch.FORWARD_PRE_HOOKS)
    )


def _check_shape(name: str, own: torch.Tensor, offered: object) -> None:
    if not isinstance(offered, torch.Tensor) or _aliases.is_lazy(own):
        return
    if offered.shape != own.shape:
        raise MTierInvalidArgumentError(
            f"{name!r} has shape {tuple(offered.shape)} in the share and {tuple(own.shape)} in "
            "the model. Build the model as it was when published"
        )


class _Model:
    """A module of `into`, and how its part of the share matched it."""

    def __init__(self, module: nn.Module, keys: tuple[object, ...]) -> None:
        self.module = module
        self.slots: dict[str, Slot] = {}
        self._keys = keys
        self._missing: list[str] | None = None
        self._unused: dict[str, Any] = {}

    def _part_of(self, state: Any) -> dict[str, Any]:
        for key in self._keys:
            state = state.get(key) if isinstance(state, Mapping) else None
        pairs = state.items() if isinstance(state, Mapping) else ()
        part: Any = collections.OrderedDict(pair for pair in pairs if isinstance(pair[0], str))
        setattr(part, _torch.METADATA, getattr(state, _torch.METADATA, {}))
        return part  # type: ignore[no-any-return]

    def match(self, state: Any, loading: Loading, *, runs_logic: bool) -> None:
        """Tells `loading` which value each tensor is to get."""
        part = self._part_of(state)
        for name, slot in self.slots.items():
            # A share also has the buffers that `state_dict` leaves out.
            by_name = not runs_logic if _is_saved(slot) else not _is_recomputed(slot)
            if by_name and isinstance(offered := part.get(name), torch.Tensor):
                _check_shape(name, slot.held.tensor, offered)
                loading.put_off(slot.held, offered)
        result = self._load(part, loading) if runs_logic else None
        self._missing = getattr(result, "missing_keys", None)
        unexpected = getattr(result, "unexpected_keys", part)
        self._unused = {key: part.get(key) for key in unexpected if key not in self.slots}

    def _load(self, part: dict[str, Any], loading: Loading) -> object:
        try:
            return loading.load(self.module, part)
        except MTierError:
            raise
        except RuntimeError as error:
            for name, slot in self.slots.items():
                _check_shape(name, slot.held.tensor, part.get(name))
            raise MTierInvalidArgumentError(f"the model refuses the share: {error}") from error

    def check(self, loaded: set[Held], required: Required) -> None:
        """Raises if a tensor would be left as it was."""
        slots, unused = self.slots, list(self._unused)
        left = {name: slot for name, slot in slots.items() if slot.held not in loaded}
        if names := [n for n, s in left.items() if s.held.tensor.is_meta and not _is_recomputed(s)]:
            raise _mismatch(names, unused, "on meta")
        saved = [name for name, slot in slots.items() if _is_saved(slot)]
        lacking = set(saved if self._missing is None else self._missing)
        missing = [name for name in left if name in lacking]
        if len(missing) < len(saved):  # if nothing matches, the names must be wrong
            missing = [name for name in missing if required(slots[name].held.tensor)]
        extra_state = sorted(lacking.difference(slots))
        if extra_state and (not slots or any(required(s.held.tensor) for s in slots.values())):
            missing += extra_state
        if missing:
            raise _mismatch(missing, unused, "unloaded")
        if unused:
            self._check_unused()

    def _check_unused(self) -> None:
        """Some modules save tensors that they cannot load, as bitsandbytes does 4-bit scales."""
        for name, own in self.module.state_dict(keep_vars=True).items():
            offered = self._unused.get(name)
            if (
                isinstance(own, torch.Tensor)
                and isinstance(offered, torch.Tensor)
                and not torch.equal(own, offered.to(own.device))
            ):
                raise MTierInvalidArgumentError(
                    f"the model saves {name!r} but cannot load it, and the share's differs. "
                    "Publish the unquantized model, and quantize after attaching"
                )


def _models(into: object, keys: tuple[object, ...]) -> Iterator[_Model]:
    if isinstance(into, nn.Module):
        yield _Model(into, keys)
    elif isinstance(into, Mapping):
        for key, part in into.items():
            yield from _models(part, (*keys, key))
    else:
        raise MTierInvalidArgumentError(
            f"into holds a {type(into).__name__}. Give a module, or a dict of modules"
        )


def _by_group(groups: dict[Held, Aliases], items: dict[Held, T]) -> dict[Aliases, dict[Held, T]]:
    grouped: dict[Aliases, dict[Held, T]] = {}
    for held, item in items.items():
        grouped.setdefault(groups[held], {})[held] = item
    return grouped


def _covered(groups: dict[Held, Aliases], loaded: list[Held]) -> set[Held]:
    """Those, and the tensors that get their values through a tie with them."""
    grouped = _by_group(groups, dict.fromkeys(loaded))
    return {held for aliases, some in grouped.items() for held in aliases.covered_by(list(some))}


class Assignment:
    """To a module, or a dict of modules."""

    def __init__(self, into: object) -> None:
        self._models = list(_models(into, ()))

    def modules(self) -> list[nn.Module]:
        return list({id(m): m for each in self._models for m in each.module.modules()}.values())

    def sole_gpu(self) -> torch.device | None:
        """The GPU that holds every parameter, if one does."""
        devices = (p.device for model in self._models for p in model.module.parameters())
        first = next(devices, None)
        if first is None or first.type != "cuda" or any(device != first for device in devices):
            return None
        return first

    def apply(
        self,
        state: Any,
        required: Required = lambda _: True,
        *,
        copy: bool = False,
        moves: bool = False,
    ) -> dict[int, list[torch.Tensor]]:
        """Changes nothing unless all of it fits.

        Args:
            state: What was published.
            required: Whether the share must have a tensor of the model. One on meta it must.
            copy: Write into the model's tensors.
            moves: Tensors on a GPU also go to the device that the share's are on.

        Returns:
            For each memory of `state` that the model now has, the tensors by which it got it.
        """
        held: dict[int, Held] = {}
        groups = self._survey(held)
        if sharded := [each.name for each in groups if _layout.is_distributed(each.tensor)]:
            raise MTierInvalidArgumentError(f"{sharded[0]!r} is a DTensor. Attach before sharding")
        on_gpu = any(each.tensor.is_cuda for each in groups)
        writer = Writer(copy=copy, keeps_devices=on_gpu and not moves)
        loading = Loading(held, groups, writer.write_copies)
        modules = self.modules()
        # Without any, names alone decide, which takes half the time.
        has_logic = any(map(has_loading_logic, modules))
        with torch.inference_mode(False), loading.undo:
            for module in modules if has_logic else ():
                loading.back_up(module)
            for model in self._models:
                model.match(state, loading, runs_logic=has_logic)
            if has_logic:  # it may have made new tensors, or views of the old
                groups = self._survey({id(each.tensor): each for each in groups})
            loaded = _covered(groups, [*loading.pending, *loading.written])
            for model in self._models:
                model.check(loaded, required)
            with torch.no_grad():
                values = loading.pending if copy else {**loading.unchanged(), **loading.pending}
                # Wrappers are first, since only their writes can still be refused.
                ordered = dict(sorted(values.items(), key=lambda v: is_strided(v[0].tensor)))
                steps = [writer.prepare(*each) for each in _by_group(groups, ordered).items()]
                loading.undo.pop_all()
                for step in steps:
                    step()
        return writer.taken

    def _survey(self, held: dict[int, Held]) -> dict[Held, Aliases]:
        for each in held.values():
            each.places.clear()
        for model in self._models:
            model.slots = _aliases.find(model.module, held)
        return _aliases.group(held.values())
