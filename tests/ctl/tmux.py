"""An interactive shell in a private tmux, for what only a terminal emulator can show."""

import os
import subprocess

from tests.harness import PATIENCE, until

BASH = ("bash", "--norc", "--noprofile")


class Tmux:
    def __init__(self, directory, shell=BASH, columns=80, rows=24):
        self._directory = directory
        self._env = {
            "PATH": os.environ["PATH"],
            "MTIER_SOCKET": os.environ["MTIER_SOCKET"],
            "HOME": str(directory),
            "LANG": "C.UTF-8",
            "PS1": "$ ",
        }
        self._run("new-session", "-d", "-x", str(columns), "-y", str(rows), *shell)
        self.wait(str.strip)

    def _run(self, *command):
        # The socket's path is relative, since the whole may be too long.
        return subprocess.check_output(
            ["tmux", "-f", os.devnull, "-S", "tmux.sock", *command],
            cwd=self._directory,
            env=self._env,
            encoding="utf-8",
            timeout=PATIENCE,
        )

    def close(self):
        self._run("kill-server")

    def type(self, text):
        """Control characters are keys: \\t is Tab, \\r is Enter and \\x03 is Ctrl-C."""
        self._run("send-keys", "-H", *text.encode().hex(" ").split())

    def resize(self, columns, rows):
        self._run("resize-window", "-x", str(columns), "-y", str(rows))

    def ask(self, *names):
        """The values of tmux's variables."""
        return self._run("display-message", "-p", " ".join(f"#{{{n}}}" for n in names)).split()

    def screen(self):
        return self._run("capture-pane", "-p")

    def wait(self, wanted):
        """Returns the screen once it has this text, or satisfies this function."""
        screen = ""

        def shown():
            nonlocal screen
            screen = self.screen()
            return wanted(screen) if callable(wanted) else wanted in screen

        try:
            until(shown)
        except AssertionError:
            raise AssertionError(f"the screen never had {wanted!r}:\n{screen}") from None
        return screen
