"""What mtier raises. Each message names the cause and the remedy."""


class MTierError(RuntimeError):
    """The base of every error that mtier raises."""


class MTierNotInitializedError(MTierError):
    """libmtier, or the mtierd program, cannot be found or loaded."""


class MTierOutOfMemoryError(MTierError):
    """A bank and its overflow banks are full, or a job cannot meet its budget. Nothing was lost."""


class MTierInvalidArgumentError(MTierError, ValueError):
    """An argument is wrong, or a remote tensor was used after it was freed."""


class MTierServiceUnavailableError(MTierError):
    """No daemon answers, or an agent has not for its grace period."""


class MTierTimeoutError(MTierError):
    """A wait ran out. What was waited for goes on."""


class MTierNotFoundError(MTierError):
    """Nothing has that name."""


class MTierAlreadyExistsError(MTierError):
    """Something has that name already."""


class MTierPermissionError(MTierError):
    """This user may not do that."""


class MTierDataLossError(MTierError):
    """Stored bytes are gone or damaged."""


class MTierUnsupportedError(MTierError):
    """This build, driver, GPU or daemon cannot do what was asked."""


class MTierWarning(RuntimeWarning):
    """Something takes more memory or time than was asked for. The results are right."""


class UnknownBankError(MTierNotFoundError, MTierInvalidArgumentError):
    """No bank has that name or number."""


class PartIndexError(MTierInvalidArgumentError, IndexError):
    """An index lies outside a remote tensor."""
