"""refuse.py CALL COMMAND...: runs a command with one system call refused, as a container would."""

import ctypes
import errno
import fcntl
import os
import platform
import struct
import sys

CALLS = ("madvise", "mbind", "pidfd_open", "openat", "fcntl", "fallocate", "fsync", "chmod")
NUMBERS = {
    "x86_64": dict(zip(CALLS, (28, 237, 434, 257, 72, 285, 74, 90))),
    "aarch64": dict(zip(CALLS, (233, 235, 434, 56, 25, 47, 82, 53))),
}

LOAD, JUMP_IF_EQUAL, JUMP_IF_SET, RETURN = 0x20, 0x15, 0x45, 0x06
NUMBER, FIRST_ARGUMENT, SECOND_ARGUMENT, THIRD_ARGUMENT = 0, 16, 24, 32
ALLOW, FAIL = 0x7FFF0000, 0x00050000
PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PR_SET_NO_NEW_PRIVS = 22, 2, 38

# Each with what a kernel that is too old, or a file system that lacks it, answers.
FEATURES = {
    "MADV_POPULATE_WRITE": ("madvise", errno.EINVAL, (THIRD_ARGUMENT, JUMP_IF_EQUAL, 23)),
    "MADV_COLLAPSE": ("madvise", errno.EINVAL, (THIRD_ARGUMENT, JUMP_IF_EQUAL, 25)),
    "O_DIRECT": ("openat", errno.EINVAL, (THIRD_ARGUMENT, JUMP_IF_SET, os.O_DIRECT)),
    "O_TMPFILE": (
        "openat",
        errno.EOPNOTSUPP,
        (THIRD_ARGUMENT, JUMP_IF_SET, os.O_TMPFILE & ~os.O_DIRECTORY),
    ),
    "F_SETLEASE": ("fcntl", errno.EINVAL, (SECOND_ARGUMENT, JUMP_IF_EQUAL, fcntl.F_SETLEASE)),
}


def program(name):
    call, error, *tests = FEATURES.get(name, (name, errno.EPERM))
    if ":" in name:  # CALL:DESCRIPTOR fails on that one alone, as on a bad drive
        call, descriptor = name.split(":")
        error, tests = errno.EIO, [(FIRST_ARGUMENT, JUMP_IF_EQUAL, int(descriptor))]
    steps = []
    for offset, jump, value in [(NUMBER, JUMP_IF_EQUAL, NUMBERS[platform.machine()][call]), *tests]:
        steps += [(LOAD, 0, 0, offset), (jump, 1, 0, value), (RETURN, 0, 0, ALLOW)]
    return [*steps, (RETURN, 0, 0, FAIL | error)]


def prctl(*arguments):
    padded = map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])
    if ctypes.CDLL(None, use_errno=True).prctl(*padded) != 0:
        raise OSError(ctypes.get_errno(), "prctl")


def main(call, *command):
    steps = program(call)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    header = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(header))
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
