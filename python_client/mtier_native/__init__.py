"""The wheel's commands. Its bin/ and lib/ are here, apart from mtier, which imports PyTorch."""

import os
import signal
import sys


def _become(name: str) -> None:
    # Python ignores these, and the program and its children would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "bin", name)
    try:
        os.execv(program, [program, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"{name}: cannot run {program}: {error.strerror}. Install mtier's wheel again")


def mtierctl() -> None:
    _become("mtierctl")


def mtierd() -> None:
    _become("mtierd")
