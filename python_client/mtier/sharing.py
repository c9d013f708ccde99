"""Shares: sealed tensors under a name, which outlive their publisher and have many readers."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable
from ctypes import POINTER, byref, c_int32, c_uint64
from typing import Any, TypeVar

import torch

from mtier import (
    _abi,
    _aliases,
    _client,
    _copy_on_write,
    _cuda,
    _layout,
    _lazy,
    _manifest,
    _tree,
    _write_hooks,
)
from mtier._assign import ModelLoader
from mtier._batch import Reads, Stored, Writes
from mtier._block import ShareBlock, Viewer
from mtier._client import BankRef, Client
from mtier._manifest import Entry, Manifest
from mtier._transfer import deadline_after
from mtier.bank_info import describe_bank
from mtier.errors import (
    MTierAlreadyExistsError,
    MTierInvalidArgumentError,
    MTierServiceUnavailableError,
    MTierTimeoutError,
)
from mtier.remote import RemoteTensor

T = TypeVar("T")

# After Ctrl-C, a wait for a publisher goes on in the background for at most this long.
_WAIT_SLICE = 1.0
# Of publishing, where each is cut short by a restart of the daemon.
_MOST_TRIES = 16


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
    return _abi.text(name, "a share's name")


def _list(client: Client, name: bytes | None) -> list[ShareInfo]:
    found: list[ShareInfo] = []

    def visit(pointer: Any, _: object) -> None:
        record = pointer.contents
        found.append(
            ShareInfo(
                name=record.name.decode(errors="replace"),
                bank=record.bank.decode(errors="replace"),
                bank_id=record.bank_id,
                size_bytes=record.size_bytes,
                uid=record.uid,
                readers=record.readers,
                public=bool(record.flags & _abi.PUBLIC),
                keep=not record.flags & _abi.TRANSIENT,
                version=record.version,
            )
        )

    client.call("mtier_list_shares", name, _abi.ShareVisitor(visit), None, of_bank=False)
    return found


def shares() -> list[ShareInfo]:
    """This user's shares and others' public ones; for an administrator, all."""
    return _list(_client.current(), None)


def unpublish(name: str) -> None:
    """Removes a share's name. Its memory is freed when its last reader has gone."""
    _client.current().call("mtier_unpublish", _name(name), of_bank=False)


def _stored(block: ShareBlock, entry: Entry) -> Stored:
    return Stored(block, entry.offset, torch.Size(entry.shape), entry.strides, entry.dtype)


def _bank_of(client: Client, name: bytes) -> BankRef:
    """Where a share is to stay when it is replaced."""
    found = c_int32()
    client.call("mtier_find_share_bank", name, byref(found), of_bank=False)
    return None if found.value < 0 else found.value


def _find_room(
    block: ShareBlock, tensors: dict[str, torch.Tensor], bank_id: BankRef, device: torch.device
) -> tuple[dict[str, Entry], list[str]]:
    """In a disk or dpu bank tensors share no page, so that damage is to one alone."""
    paged = describe_bank(bank_id).kind in ("disk", "dpu")
    while True:
        entries, distinct, size = _manifest.lay_out(
            tensors, _abi.PAGE_BYTES if paged else _manifest.ALIGNMENT
        )
        block.allocate(_client.bank_text(bank_id), size, _cuda.ordinal(device))
        if paged or block.mapped:
            return entries, distinct
        # It overflowed. To name that bank would be to ask that the share be kept there.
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
    if "/" not in name and _list(client, text) and not replace:
        raise MTierAlreadyExistsError(
            f"the share {name!r} exists. Pass replace=True, or choose another name"
        )
    flags = _abi.REPLACE * bool(replace) | _abi.PUBLIC * bool(public) | _abi.TRANSIENT * (not keep)
    client.holds_shares |= not keep
    met, tries = client.boot_id, 0
    while True:
        try:
            bank = _bank_of(client, text) if replace and bank_id is None else bank_id
            return _write_and_name(client, text, tensors, tree, bank, flags)
        except MTierServiceUnavailableError:
            # A new daemon cannot seal what the last one leased, so the tensors are copied again.
            now, tries = client.find_daemon(), tries + 1
            if now is None or now == met or tries == _MOST_TRIES:
                raise
            met = now


def _write_and_name(
    client: Client,
    text: bytes,
    tensors: dict[str, torch.Tensor],
    tree: _tree.Tree,
    bank_id: BankRef,
    flags: int,
) -> int:
    gpus = (tensor.device for tensor in tensors.values() if not tensor.is_cpu)
    block = ShareBlock(client)
    try:
        entries, distinct = _find_room(block, tensors, bank_id, next(gpus, _cuda.CPU))
        writes = Writes(None, blocking=True)
        for key in distinct:
            writes.add(_stored(block, entries[key]), tensors[key])
        writes.start()
        record = _manifest.to_record(Manifest(entries, tree))
        version = c_uint64()
        arguments = text, _abi.u64(block.id), byref(record), flags, byref(version)
        client.call("mtier_publish_versioned", *arguments, of_bank=False)
        return version.value
    finally:
        block.free()  # or a traceback would hold its room


def _hold(name: bytes, device: int, wait: float, newer_than: int) -> tuple[ShareBlock, Manifest]:
    block = ShareBlock(_client.current())
    lib = block.client.lib
    share = POINTER(_abi.Share)()
    size = _abi.ATTACH_OPTIONS.size
    options = _abi.ATTACH_OPTIONS.pack(size, 0, math.ceil(wait * 1000), device, 0, newer_than)

    def call() -> Manifest:
        _abi.check(lib.mtier_attach(block.client.handle, name, options, byref(share)))
        try:
            block.id = share[0].block
            block.note_place()
            return _manifest.from_record(share[0].manifest[0])
        finally:
            lib.mtier_share_release(share)

    return block, _client.interruptibly(call)


def _version(value: object) -> int:
    number = 0 if value is None else _client.whole_number(value)
    if number is None or not 0 <= number < 1 << 64:
        raise MTierInvalidArgumentError(
            f"newer_than is {value!r:.80}. Give a version, as publish returns and shares() lists"
        )
    return number


def _await(
    name: bytes, device: int, timeout: float | None, newer_than: int = 0
) -> tuple[ShareBlock, Manifest]:
    if timeout is None:
        return _hold(name, device, 0, newer_than)
    deadline = deadline_after(timeout)
    while True:
        left = deadline - time.monotonic()
        try:
            return _hold(name, device, min(max(left, 1e-3), _WAIT_SLICE), newer_than)
        except MTierTimeoutError:
            if time.monotonic() >= deadline:
                raise


def _tensors(
    entries: dict[str, Entry],
    make_flat: Callable[[int, int, torch.dtype], T],
    give_shape: Callable[[T, tuple[int, ...], _layout.Strides], T],
) -> dict[str, T]:
    """Tensors over the same bytes get one storage, and equal ones are one object."""
    flats: dict[tuple[int, int, torch.dtype], T] = {}
    shaped: dict[Entry, T] = {}
    tensors = {}
    for name, entry in entries.items():
        offset, shape, strides, dtype = entry
        run = offset, math.prod(shape), dtype
        tensor = shaped.get(entry) if run[1] else None
        if tensor is None:
            flat = flats.get(run)
            if flat is None:
                flat = flats[run] = make_flat(*run)
            tensor = shaped[entry] = give_shape(flat, shape, strides)
        tensors[name] = tensor
    return tensors


def _add_read(
    reads: Reads,
    block: ShareBlock,
    device: torch.device,
    offset: int,
    count: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    flat = _cuda.empty((count,), (1,), dtype, device, None)
    reads.add(_stored(block, Entry(offset, (count,), (1,), dtype)), flat)
    return flat


def _copies(
    block: ShareBlock, entries: dict[str, Entry], device: torch.device
) -> dict[str, torch.Tensor]:
    reads = Reads(None, blocking=True)
    make_flat = functools.partial(_add_read, reads, block, device)
    tensors = _tensors(entries, make_flat, torch.Tensor.as_strided)
    reads.start()
    return tensors


def _unread(block: ShareBlock, entries: dict[str, Entry]) -> dict[str, _lazy.LazyValue]:
    reader = os.getpid()

    # Whoever uses a tensor first must not decide for the rest that autograd cannot.
    @torch.inference_mode(False)
    def read(offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        if os.getpid() != reader:
            raise MTierInvalidArgumentError(
                "this tensor of a disk or dpu share was not read before the fork. Attach the share "
                "in the child, or with device='cpu' before forking"
            )
        reads = Reads(None, blocking=True)
        flat = _add_read(reads, block, _cuda.CPU, offset, count, dtype)
        reads.start()
        return flat

    def make_flat(offset: int, count: int, dtype: torch.dtype) -> _lazy.LazyValue:
        return _lazy.LazyValue(lambda: read(offset, count, dtype))

    def give_shape(
        flat: _lazy.LazyValue, shape: tuple[int, ...], strides: _layout.Strides
    ) -> _lazy.LazyValue:
        return _lazy.LazyValue(lambda: flat.get().as_strided(shape, strides))

    return _tensors(entries, make_flat, give_shape)


def attach_remote(name: str, device: _cuda.DeviceRef | None = None) -> Any:
    """What was published, with a `RemoteTensor` in place of each tensor. Nothing is read yet.

    They hold this version for as long as they live, and cannot be written. Tied tensors are one
    object. `device` is where `prefetch` puts them; by default, the CPU.
    """
    where = _cuda.CPU if device is None else _cuda.resolve(device)
    block, manifest = _await(_name(name), _cuda.ordinal(where), None)
    made: dict[Entry, RemoteTensor] = {}
    for entry in manifest.entries.values():
        offset, shape, strides, dtype = entry
        made[entry] = remote = RemoteTensor(block, torch.Size(shape), strides, dtype, dtype, where)
        remote._offset, remote._is_part = offset, True
    remotes = {key: made[entry] for key, entry in manifest.entries.items()}
    return _tree.unflatten(remotes, manifest.tree)


def _lazy_state(block: ShareBlock, manifest: Manifest) -> Any:
    return _lazy.as_lazy_state(_tree.unflatten(_unread(block, manifest.entries), manifest.tree))


def _assign(
    apply: Callable[[Any], dict[int, list[torch.Tensor]]],
    tensors: dict[str, torch.Tensor],
    manifest: Manifest,
) -> None:
    """Leaves in `tensors` a copy of each that training the model would write under another name."""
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
    assignment = None if into is None else ModelLoader(into)
    gpu = None if assignment is None else assignment.sole_gpu()
    user = _cuda.ordinal(where or gpu or _cuda.device_in_use())
    block, manifest = _await(text, user, timeout, _version(newer_than))
    if where is None and gpu is not None and not copy and block.describe().device != gpu.index:
        where = gpu
    apply = assignment and functools.partial(
        assignment.apply, required=lambda _: strict, copy=copy, moves=device is not None
    )
    if where is None and not block.mapped:
        if apply:
            apply(_lazy_state(block, manifest))
        return _lazy_state(block, manifest)
    on_gpu = where is None and block.describe().device != _abi.HOST
    # A model's tensors must be fit for autograd.
    with torch.inference_mode(into is None and torch.is_inference_mode_enabled()):
        if where is None:
            tensors = _tensors(manifest.entries, Viewer(block).flat, torch.Tensor.as_strided)
        else:
            tensors = _copies(block, manifest.entries, where)
        if on_gpu:
            _write_hooks.install()
            _copy_on_write.add_share(block, tensors.values())
        if apply:
            _assign(apply, tensors, manifest)
    if on_gpu and assignment is not None:
        _write_hooks.protect(assignment.modules())
    return _tree.unflatten(tensors, manifest.tree)
