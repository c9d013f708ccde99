"""Shares: sealed tensors under a name, which outlive their publisher and have many readers."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from mtier import _aliases, _client, _copy_on_write, _cuda, _lazy, _manifest, _tree, _write_hooks
from mtier._assign import ModelLoader
from mtier._client import BankRef
from mtier._library import FOR_SHARE, HOST, native
from mtier._manifest import Entry, Manifest, Run
from mtier._transfer import deadline_after
from mtier._views import Viewer
from mtier.bank_info import describe_bank
from mtier.errors import (
    MTierAlreadyExistsError,
    MTierInvalidArgumentError,
    MTierServiceUnavailableError,
    MTierTimeoutError,
)
from mtier.remote import RemoteTensor
from mtier.tensors import copy_many, prefetch_many

T = TypeVar("T")

# After Ctrl-C, a wait for a publisher goes on in the background for at most this long.
_WAIT_SLICE = 1.0
# How often to try publishing, if restarts of the daemon keep cutting it short.
_MOST_TRIES = 16
_ALIGNMENT = 256
# In a disk or dpu bank each tensor starts on a page, so that damage is to one tensor alone.
_PAGE_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class ShareInfo:
    """One share, as `mtierctl shares --json` shows it."""

    #: As this user would attach it: another's is "USER/NAME".
    name: str
    bank: str
    bank_id: int
    size_bytes: int
    uid: int
    #: The processes that hold this version.
    readers: int
    public: bool
    keep: bool
    #: Greater for each later version of the name.
    version: int = dataclasses.field(default=0, compare=False)


def _name(name: object) -> bytes:
    if not isinstance(name, str):
        raise MTierInvalidArgumentError(f"a share's name is text, not a {type(name).__name__}")
    return _client.text(name, "a share's name")


def shares() -> list[ShareInfo]:
    """This user's shares and others' public ones; for an administrator, all."""
    return [ShareInfo(*fields) for fields in native.list_shares(_client.current())]


def unpublish(name: str) -> None:
    """Removes a share's name. Its memory is freed when its last reader has gone."""
    native.unpublish(_client.current(), _name(name))


def _remote(block: native.Block, device: torch.device, entry: Entry) -> RemoteTensor:
    offset, shape, strides, dtype = entry
    return native.new_stored(
        RemoteTensor, block, torch.Size(shape), strides, dtype, dtype, _cuda.ordinal(device), offset
    )


def _allocate(
    client: native.Client, tensors: dict[str, torch.Tensor], bank_id: BankRef
) -> tuple[native.Block, dict[str, Entry], list[str]]:
    """A block for the tensors, an entry for each, and the names of those to copy."""
    device = next((tensor.device.index for tensor in tensors.values() if not tensor.is_cpu), HOST)
    paged = describe_bank(bank_id).kind in ("disk", "dpu")
    while True:
        entries, distinct, size = _manifest.lay_out(tensors, _PAGE_BYTES if paged else _ALIGNMENT)
        block = client.allocate(_client.bank_text(bank_id), size, device, FOR_SHARE)
        if paged or block.mapped:
            return block, entries, distinct
        # It overflowed. To name that bank instead would ask that the share be kept there.
        block.free()
        paged = True


def publish(
    name: str,
    state: object,
    bank_id: BankRef = None,
    replace: bool = False,
    public: bool = False,
    keep: bool = True,
) -> int:
    """Copies tensors into a bank and names them. The share appears whole or not at all.

    Args:
        name: Up to 255 bytes of text with no slash. Each user has its own names.
        state: A module, or nested dicts, lists and tuples of modules, tensors and plain values.
        bank_id: As for `offload`. By default, a share that is replaced stays in its bank.
        replace: Take the name from an earlier version, whose readers keep it.
        public: Let other users attach it as "USER/NAME".
        keep: If False, it ends once this process has gone and no reader holds it.

    Returns:
        The new version, which is greater than each earlier one of this name.

    Raises:
        MTierAlreadyExistsError: The name is taken, and `replace` is False.
    """
    text = _name(name)
    tensors, tree = _tree.flatten(state)
    client = _client.current()
    # The daemon decides at the end. Asking now too saves copying for nothing.
    if "/" not in name and native.has_share(client, text) and not replace:
        raise MTierAlreadyExistsError(
            f"the share {name!r} exists. Pass replace=True, or choose another name"
        )
    client.holds_shares |= not keep

    def attempt() -> int:
        bank = native.find_share_bank(client, text) if replace and bank_id is None else bank_id
        block, entries, distinct = _allocate(client, tensors, bank)
        try:
            remotes = [_remote(block, _cuda.CPU, entries[key]) for key in distinct]
            copy_many(remotes, [tensors[key] for key in distinct])
            record = _manifest.to_record(Manifest(entries, tree))
            return native.publish(block, text, *record, replace, public, keep)
        finally:
            block.free()  # or a traceback would hold its room

    boot_id = client.boot_id
    for _ in range(_MOST_TRIES - 1):
        try:
            return attempt()
        except MTierServiceUnavailableError:
            # A new daemon cannot seal what the last one leased, so the tensors are copied again.
            now = _client.find_daemon(client)
            if now is None or now == boot_id:
                raise
            boot_id = now
    return attempt()


def _version(value: object) -> int:
    number = 0 if value is None else _client.whole_number(value)
    if number is None or not 0 <= number < 1 << 64:
        raise MTierInvalidArgumentError(
            f"newer_than is {value!r:.80}. Give a version, as publish returns and shares() lists"
        )
    return number


def _hold(
    name: bytes, device: int, timeout: float | None = None, newer_than: int = 0
) -> tuple[native.Block, Manifest]:
    client, deadline = _client.current(), deadline_after(timeout)
    while True:
        left = min(max(deadline - time.monotonic(), 1e-3), _WAIT_SLICE)
        wait_ms = 0 if timeout is None else math.ceil(left * 1000)
        try:
            block, tensors, metadata = native.attach(client, name, device, wait_ms, newer_than)
            return block, _manifest.from_record(tensors, metadata)
        except MTierTimeoutError:
            if timeout is None or time.monotonic() >= deadline:
                raise


def _by_name(manifest: Manifest, make: Callable[[Entry], T]) -> dict[str, T]:
    """Equal entries get one object, unless they are empty."""
    made = {e: make(e) for e in dict.fromkeys(manifest.entries.values()) if 0 not in e.shape}
    return {name: make(e) if 0 in e.shape else made[e] for name, e in manifest.entries.items()}


def _read(
    block: native.Block, runs: Iterable[Run], device: torch.device
) -> dict[Run, torch.Tensor]:
    """A flat copy of each run."""
    flats = {run: _remote(block, device, Entry(run[0], (run[1],), (1,), run[2])) for run in runs}
    return prefetch_many(flats, reuse=True)


def _tensors(
    block: native.Block, manifest: Manifest, device: torch.device | None
) -> dict[str, torch.Tensor]:
    """Copies on `device`, or with None views."""
    runs = dict.fromkeys(entry.run for entry in manifest.entries.values())
    if device is None:
        viewer = Viewer(block)
        flats = {run: viewer.flat(*run) for run in runs}
    else:
        flats = _read(block, runs, device)
    return _by_name(manifest, lambda entry: flats[entry.run].as_strided(entry.shape, entry.strides))


def _lazy_state(block: native.Block, manifest: Manifest) -> Any:
    """What was published, in containers that read each tensor when it is first used."""
    reader = os.getpid()

    # Whoever uses a tensor first must not decide for the rest that autograd cannot.
    @torch.inference_mode(False)
    def read(run: Run) -> torch.Tensor:
        if os.getpid() != reader:
            raise MTierInvalidArgumentError(
                "this tensor of a disk or dpu share was not read before the fork. Attach the share "
                "in the child, or with device='cpu' before forking"
            )
        return _read(block, [run], _cuda.CPU)[run]

    flats: dict[Run, _lazy.LazyValue] = {}

    def make(entry: Entry) -> _lazy.LazyValue:
        flat = flats.setdefault(entry.run, _lazy.LazyValue(functools.partial(read, entry.run)))
        return _lazy.LazyValue(lambda: flat.get().as_strided(entry.shape, entry.strides))

    return _lazy.as_lazy_state(_tree.unflatten(_by_name(manifest, make), manifest.tree))


def attach_remote(name: str, device: _cuda.DeviceRef | None = None) -> Any:
    """What was published, with a `RemoteTensor` in place of each tensor. Nothing is read yet.

    They hold this version for as long as they live, and cannot be written. Tied tensors are one
    object. `device` is where `prefetch` puts them; by default, the CPU.
    """
    where = _cuda.CPU if device is None else _cuda.resolve(device)
    block, manifest = _hold(_name(name), _cuda.ordinal(where))
    if block.device != HOST:  # for the views that `as_tensor` makes
        _write_hooks.install()
        _copy_on_write.add_share(block, ())
    remotes = _by_name(manifest, functools.partial(_remote, block, where))
    return _tree.unflatten(remotes, manifest.tree)


def _assign(
    apply: Callable[[Any], dict[int, list[torch.Tensor]]],
    tensors: dict[str, torch.Tensor],
    manifest: Manifest,
) -> None:
    """Loads the model. Where it took a tensor under one name, the other names get a copy.

    Training the model would otherwise change what `attach` returns under those names.
    """
    offered = {name: tensor.detach() for name, tensor in tensors.items()}  # an object for each name
    taken = apply(_tree.unflatten(offered, manifest.tree))
    copies: dict[torch.Tensor, torch.Tensor] = {}
    for name, tensor in tensors.items():
        takers = taken.get(_aliases.memory_of(tensor))
        if takers is not None and not any(offered[name] is each for each in takers):
            if tensor not in copies:
                copies[tensor] = tensor.clone()
            tensors[name] = copies[tensor]


def attach(
    name: str,
    timeout: float | None = None,
    *,
    into: object = None,
    device: _cuda.DeviceRef | None = None,
    strict: bool = True,
    copy: bool = False,
    newer_than: int | None = None,
) -> Any:
    """What was published, with a module as a dict. Its tensors are views, which cost no memory.

    They hold this version for as long as they live. Writing a view of a host bank changes this
    attachment alone. A view of a gpu bank is a CUDA tensor, which is copied when it is first
    written. From a disk or dpu bank they are CPU copies, each read when its key is first used.

    Args:
        name: This user's share, or another's public one as "USER/NAME".
        timeout: Seconds to wait for the publisher. With None, it must be there now.
        into: A module, or a dict of modules, to load as `load_state_dict` does. Its tensors take
            the share's memory and dtypes, so it may be on meta. A refusal changes nothing.
        device: Give copies on this device instead of views. For a module that is on one GPU, that
            is the default.
        strict: Raise if the share lacks any parameter or persistent buffer of `into`.
        copy: Write into the tensors of `into`, which keep their dtypes and addresses.
        newer_than: Pass over this version and earlier ones, as if there were no share.

    Raises:
        MTierNotFoundError: There is no such share.
        MTierTimeoutError: None came within `timeout`.
    """
    text = _name(name)
    where = None if device is None else _cuda.resolve(device)
    if copy and into is None:
        raise MTierInvalidArgumentError(
            "copy=True writes into a model. Give into=, or for copies of the tensors, device="
        )
    loader = None if into is None else ModelLoader(into)
    gpu = None if loader is None else loader.sole_gpu()
    user = _cuda.ordinal(where or gpu or _cuda.device_in_use())
    block, manifest = _hold(text, user, timeout, _version(newer_than))
    if where is None and gpu is not None and not copy and block.device != gpu.index:
        where = gpu
    apply = loader and functools.partial(
        loader.apply, required=lambda _: strict, copy=copy, moves=device is not None
    )
    if where is None and not block.mapped:
        if apply:
            apply(_lazy_state(block, manifest))
        return _lazy_state(block, manifest)
    on_gpu = where is None and block.device != HOST
    # A model's tensors must be fit for autograd.
    with torch.inference_mode(into is None and torch.is_inference_mode_enabled()):
        tensors = _tensors(block, manifest, where)
        if on_gpu:
            _write_hooks.install()
            _copy_on_write.add_share(block, tensors.values())
        if apply:
            _assign(apply, tensors, manifest)
    if on_gpu and loader is not None:
        _write_hooks.protect(loader.modules())
    return _tree.unflatten(tensors, manifest.tree)
