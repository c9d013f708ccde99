"""Giving a module the tensors of a share in place of its own."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from mtier import _aliases, _layout, _torch
from mtier._aliases import AliasGroup, Attribute, ModelTensor, is_strided
from mtier._load_recorder import LoadRecorder, has_loading_logic
from mtier._writer import TensorWriter
from mtier.errors import MTierError, MTierInvalidArgumentError

T = TypeVar("T")

_MOST_NAMED = 5

Required = Callable[[torch.Tensor], bool]
Groups = dict[ModelTensor, AliasGroup]


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"{name!r:.120}" for name in names[:_MOST_NAMED]) + more


def _wrapper_prefix(longer: list[str], shorter: list[str]) -> str | None:
    """What a wrapper, such as torch.compile's or an adapter's, has added to one side's names."""
    wanted = set(shorter)
    for name in longer[:100]:
        parts = name.split(".")[:32]
        for start, end in itertools.combinations(range(len(parts)), 2):
            if ".".join(parts[:start] + parts[end:]) in wanted:
                return ".".join(parts[start:end]) + "."
    return None


def _mismatch(missing: list[str], unused: list[str], why: str) -> MTierInvalidArgumentError:
    text = f"the share has nothing for {_listed(missing)}, which would be left {why}"
    if unused:
        text += f"; it has {_listed(unused)}, which the model lacks"
    if part := _wrapper_prefix(missing, unused):
        remedy = f"The model's names have {part!r:.120} and the share's do not. Attach before "
        remedy += "wrapping the model, or into the module inside"
    elif part := _wrapper_prefix(unused, missing):
        remedy = f"The share's names have {part!r:.120} and the model's do not. Publish the module "
        remedy += "inside the wrapper, or wrap this one too"
    elif why == "on meta":
        remedy = "Publish the whole module, or give those tensors values first"
    else:
        remedy = "Publish a module that is built like this one. To keep only some tensors as they "
        remedy += "are, such as adapters, pass strict=False"
    return MTierInvalidArgumentError(f"{text}. {remedy}")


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
        self.attributes: dict[str, Attribute] = {}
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

    def match(self, state: Any, recorder: LoadRecorder, *, runs_logic: bool) -> None:
        """Tells `recorder` which value each tensor is to get."""
        part = self._part_of(state)
        for name, each in self.attributes.items():
            # `load_state_dict` passes over non-persistent buffers, which a share also has.
            by_name = not (runs_logic if each.is_saved() else each.is_recomputed())
            if by_name and isinstance(offered := part.get(name), torch.Tensor):
                _check_shape(name, each.target.tensor, offered)
                recorder.defer(each.target, offered)
        result = self._load(part, recorder) if runs_logic else None
        self._missing = getattr(result, "missing_keys", None)
        unexpected = getattr(result, "unexpected_keys", part)
        self._unused = {key: part.get(key) for key in unexpected if key not in self.attributes}

    def _load(self, part: dict[str, Any], recorder: LoadRecorder) -> object:
        try:
            return recorder.load(self.module, part)
        except MTierError:
            raise
        except RuntimeError as error:
            for name, each in self.attributes.items():
                _check_shape(name, each.target.tensor, part.get(name))
            raise MTierInvalidArgumentError(f"the model refuses the share: {error}") from error

    def check(self, loaded: set[ModelTensor], required: Required) -> None:
        """Raises if a tensor would be left as it was."""
        attributes, unused = self.attributes, list(self._unused)
        left = {name: each for name, each in attributes.items() if each.target not in loaded}
        on_meta = (name for name, each in left.items() if each.target.tensor.is_meta)
        if names := [name for name in on_meta if not attributes[name].is_recomputed()]:
            raise _mismatch(names, unused, "on meta")
        saved = [name for name, each in attributes.items() if each.is_saved()]
        lacking = set(saved if self._missing is None else self._missing)
        missing = [name for name in left if name in lacking]
        if len(missing) < len(saved):  # if nothing matches, the names must be wrong
            missing = [name for name in missing if required(attributes[name].target.tensor)]
        extra_state = sorted(lacking.difference(attributes))
        tensors = (each.target.tensor for each in attributes.values())
        if extra_state and (not attributes or any(map(required, tensors))):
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


def _by_group(
    groups: Groups, items: dict[ModelTensor, T]
) -> dict[AliasGroup, dict[ModelTensor, T]]:
    grouped: dict[AliasGroup, dict[ModelTensor, T]] = {}
    for target, item in items.items():
        grouped.setdefault(groups[target], {})[target] = item
    return grouped


def _covered(groups: Groups, loaded: list[ModelTensor]) -> set[ModelTensor]:
    """The loaded tensors, and those that get their values through a tie with them."""
    grouped = _by_group(groups, dict.fromkeys(loaded))
    return {each for group, some in grouped.items() for each in group.covered_by(list(some))}


class ModelLoader:
    """Loads a share's state into a module, or a dict of modules."""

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
            required: Whether the share must have this tensor. It must have each that is on meta.
            copy: Write into the model's tensors.
            moves: Tensors on a GPU also go to the device that the share's are on.

        Returns:
            For each storage of `state` that the model took, the tensors that it was offered as.
        """
        by_id: dict[int, ModelTensor] = {}
        groups = self._find_tensors(by_id)
        if sharded := [each.name for each in groups if _layout.is_distributed(each.tensor)]:
            raise MTierInvalidArgumentError(f"{sharded[0]!r} is a DTensor. Attach before sharding")
        on_gpu = any(each.tensor.is_cuda for each in groups)
        writer = TensorWriter(copy=copy, keeps_devices=on_gpu and not moves)
        recorder = LoadRecorder(by_id, groups, writer.write_copies)
        modules = self.modules()
        # If no module has its own logic, matching by name gives the same result in half the time.
        has_logic = any(map(has_loading_logic, modules))
        with torch.inference_mode(False), recorder.undo:
            for module in modules if has_logic else ():
                recorder.snapshot(module)
            for model in self._models:
                model.match(state, recorder, runs_logic=has_logic)
            if has_logic:  # it may have made new tensors, or views of the old
                groups = self._find_tensors({id(each.tensor): each for each in groups})
            loaded = _covered(groups, [*recorder.pending, *recorder.written])
            for model in self._models:
                model.check(loaded, required)
            with torch.no_grad():
                values = recorder.pending if copy else {**recorder.unchanged(), **recorder.pending}
                # Wrappers are first, since only their writes can still be refused.
                ordered = dict(sorted(values.items(), key=lambda v: is_strided(v[0].tensor)))
                steps = [writer.prepare(*each) for each in _by_group(groups, ordered).items()]
                recorder.undo.pop_all()
                for step in steps:
                    step()
        return writer.taken

    def _find_tensors(self, by_id: dict[int, ModelTensor]) -> Groups:
        for each in by_id.values():
            each.places.clear()
        for model in self._models:
            model.attributes = _aliases.find(model.module, by_id)
        return _aliases.group(by_id.values())
