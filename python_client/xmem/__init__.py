"""mtier under the names that programs written against the xmem-mtier package use."""

import mtier
from mtier import *  # noqa: F403
from mtier import _dynamo
from xmem import mtier_sdk

_dynamo.exempt(__name__)

#: The class of remote tensors. It has no `data_ptr`, which is how callers tell it from a tensor.
XMemTensorMTier = mtier.RemoteTensor

__version__ = mtier.__version__

__all__ = ["XMemTensorMTier", "mtier_sdk"]
__all__ += mtier.__all__
