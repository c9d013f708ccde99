"""mtier: a memory tier for GPU training.

    remote = mtier.offload(tensor)    # into a bank that mtierd leases to this process
    del tensor
    tensor = remote.prefetch()        # back again, bit for bit

No call to initialise is needed. The daemon is found through MTIER_SOCKET, else at its usual places.
"""

from mtier import _dynamo, _graphs, cuda, memory
from mtier._client import connect
from mtier._dtypes import scaled_fp8
from mtier.bank_info import (
    BankInfo,
    banks,
    describe_bank,
    is_available,
    mbank_count,
    memory_allocated,
    memory_available,
    parse_size,
    reserve,
)
from mtier.daemon import LocalDaemon, local_daemon
from mtier.errors import (
    MTierAlreadyExistsError,
    MTierDataLossError,
    MTierError,
    MTierInvalidArgumentError,
    MTierNotFoundError,
    MTierNotInitializedError,
    MTierOutOfMemoryError,
    MTierPermissionError,
    MTierServiceUnavailableError,
    MTierTimeoutError,
    MTierUnsupportedError,
    MTierWarning,
)
from mtier.fence import Fence
from mtier.pinned import PinnedMemoryPool
from mtier.remote import RemoteTensor
from mtier.sharing import ShareInfo, attach, attach_remote, publish, shares, unpublish
from mtier.tensors import allocate, offload, offload_many, prefetch_many
from mtier.training.activations import ActivationOffloader, offload_activations
from mtier.training.fitting.fitted import Fitted, fit
from mtier.training.optimizer import OffloadOptimizer
from mtier.training.parking import Parked, park
from mtier.training.stats import TransferStats
from mtier.training.weights import OffloadedWeights, offload_weights

_dynamo.exempt(__name__)
_graphs.watch()

__version__ = "0.1.0"

__all__ = [
    "ActivationOffloader",
    "BankInfo",
    "Fence",
    "Fitted",
    "LocalDaemon",
    "MTierAlreadyExistsError",
    "MTierDataLossError",
    "MTierError",
    "MTierInvalidArgumentError",
    "MTierNotFoundError",
    "MTierNotInitializedError",
    "MTierOutOfMemoryError",
    "MTierPermissionError",
    "MTierServiceUnavailableError",
    "MTierTimeoutError",
    "MTierUnsupportedError",
    "MTierWarning",
    "OffloadOptimizer",
    "OffloadedWeights",
    "Parked",
    "PinnedMemoryPool",
    "RemoteTensor",
    "ShareInfo",
    "TransferStats",
    "allocate",
    "attach",
    "attach_remote",
    "banks",
    "connect",
    "cuda",
    "describe_bank",
    "fit",
    "is_available",
    "local_daemon",
    "mbank_count",
    "memory",
    "memory_allocated",
    "memory_available",
    "offload",
    "offload_activations",
    "offload_many",
    "offload_weights",
    "park",
    "parse_size",
    "prefetch_many",
    "publish",
    "reserve",
    "scaled_fp8",
    "shares",
    "unpublish",
]
