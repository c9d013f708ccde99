"""mtierctl with its standard output or error on a real terminal."""

import contextlib
import fcntl
import os
import struct
import subprocess
import termios
from pathlib import Path

from tests.harness import MTIERCTL, PATIENCE, until


class Terminal:
    """Takes standard error. It starts stopped, so the command cannot get past its first chunk."""

    def __init__(self, *arguments, columns=80, prefix=(), term="xterm"):
        self._screen, self._line = os.openpty()
        fcntl.ioctl(self._line, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        termios.tcflow(self._line, termios.TCOOFF)
        self.process = subprocess.Popen(
            [*prefix, MTIERCTL, *arguments],
            env={**os.environ, "TERM": term},
            stdout=subprocess.DEVNULL,
            stderr=self._line,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait(PATIENCE)
        os.close(self._screen)
        if self._line is not None:
            os.close(self._line)

    def await_first_chunk(self):
        def drawing():
            assert self.process.poll() is None
            # The first argument of the system call that it is blocked in.
            return Path(f"/proc/{self.process.pid}/syscall").read_text().split()[1:2] == ["0x2"]

        until(drawing, "the progress bar")

    def finish(self):
        """Lets it go on. Returns its exit status and all that it wrote."""
        termios.tcflow(self._line, termios.TCOON)
        os.close(self._line)
        self._line = None
        written = read_to_end(self._screen)
        return self.process.wait(PATIENCE), written


def on_terminal(*arguments, columns=80, **variables):
    """All that a command that succeeds writes to a terminal that is its standard output."""
    screen, line = os.openpty()
    fcntl.ioctl(line, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **variables}
    with subprocess.Popen([MTIERCTL, *arguments], env=env, stdout=line) as process:
        os.close(line)
        written = read_to_end(screen)
    os.close(screen)
    assert process.returncode == 0
    return written.replace("\r\n", "\n")


def read_to_end(screen):
    written = b""
    with contextlib.suppress(OSError):  # EIO is a terminal's end of file
        while part := os.read(screen, 4096):
            written += part
    return written.decode()
