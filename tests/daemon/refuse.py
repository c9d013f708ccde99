"""refuse.py CALL COMMAND...: runs a command with one system call refused, as a container would."""

import ctypes
import errno
import os
import platform
import struct
import sys

NUMBERS = {
    "x86_64": {"madvise": 28, "mbind": 237, "pidfd_open": 434},
    "aarch64": {"madvise": 233, "mbind": 235, "pidfd_open": 434},
}
ADVICE = {"MADV_POPULATE_WRITE": 23, "MADV_COLLAPSE": 25}

LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
NUMBER_OFFSET, THIRD_ARGUMENT_OFFSET = 0, 32
ALLOW, FAIL = 0x7FFF0000, 0x00050000
PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PR_SET_NO_NEW_PRIVS = 22, 2, 38


def program(call):
    numbers = NUMBERS[platform.machine()]
    if call in ADVICE:
        # What a kernel that is too old answers.
        error = errno.EINVAL
        tests = [(NUMBER_OFFSET, numbers["madvise"]), (THIRD_ARGUMENT_OFFSET, ADVICE[call])]
    else:
        error = errno.EPERM
        tests = [(NUMBER_OFFSET, numbers[call])]
    steps = []
    for offset, value in tests:
        steps += [(LOAD, 0, 0, offset), (JUMP_IF_EQUAL, 1, 0, value), (RETURN, 0, 0, ALLOW)]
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
