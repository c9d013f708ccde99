"""delay_line.py SECONDS: passes frames between tap0 and tap1, late, until its input ends.

Not every kernel has netem, and a TCP relay would miss the connections that UCX makes for itself.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF = 0x400454CA
TAP_WITHOUT_HEADER = 0x1002


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name, TAP_WITHOUT_HEADER))
    return tap


def main(delay):
    one, other = open_tap(b"tap0"), open_tap(b"tap1")
    print(flush=True)
    frames = collections.deque()
    while True:
        wait = max(frames[0][0] - time.monotonic(), 0) if frames else None
        for source in select.select([sys.stdin, one, other], [], [], wait)[0]:
            if source is sys.stdin:
                return
            sink = other if source == one else one
            frames.append((time.monotonic() + delay, sink, os.read(source, 1 << 16)))
        while frames and frames[0][0] <= time.monotonic():
            _, sink, frame = frames.popleft()
            with contextlib.suppress(OSError):  # it is not up yet
                os.write(sink, frame)


if __name__ == "__main__":
    main(float(sys.argv[1]))
