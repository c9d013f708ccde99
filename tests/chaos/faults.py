"""What is done to the cluster. Each fault mends itself, and lasts a while, so these do sleep."""

import collections
import contextlib
import os
import random
import signal
import time

from tests.chaos.board import CLIENTS
from tests.harness import FAKE_CUDA

GRACE = 12


class Cluster:
    def __init__(self, *, board, board_path, agent, daemon, host, drive, start_worker):
        self.board, self.agent, self.daemon = board, agent, daemon
        self.counts = collections.Counter()
        self._board_path, self._host, self._drive = board_path, host, drive
        self._start_worker = start_worker
        self.workers = [self._start_client() for _ in range(CLIENTS)]
        for slot in range(CLIENTS):
            self._set_going(slot, slot)

    def _start_client(self):
        worker = self._start_worker(self.daemon)
        worker.run(f"enter_namespaces({self._host.pid}); ctypes.CDLL('{FAKE_CUDA}').cuInit(0)")
        worker.run("from tests.chaos.client import Client")
        return worker

    def _set_going(self, slot, seed):
        self.workers[slot].send(
            f"client = Client('{self._board_path}', {slot}, {seed}); client.live()"
        )

    def torment(self, faults, seed, deadline):
        """Goes through all the faults in a random order, at least once."""
        chance = random.Random(seed)
        while True:
            for fault in chance.sample(faults, len(faults)):
                time.sleep(chance.uniform(0.2, 1.5))
                fault(chance)
                self.counts[fault.__name__.replace("_", " ")] += 1
                if self.board.over:
                    return
            if time.monotonic() > deadline:
                return

    def _pause(self, pid, seconds):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(seconds)
            os.kill(pid, signal.SIGCONT)

    def kill_a_client(self, chance):
        slot = chance.randrange(CLIENTS)
        victim = self.workers[slot]
        if victim.has_answered():
            return  # its failure must be heard
        self.workers[slot] = self._start_client()
        victim.kill()
        victim.join()
        self._set_going(slot, chance.getrandbits(32))  # only now, since they publish the same names

    def stop_a_client(self, chance):
        self._pause(chance.choice(self.workers).pid, chance.uniform(0, 4))

    def kill_the_daemon(self, chance):
        with self.board.allowing_loss("daemon_epoch"):
            how = chance.choice((signal.SIGKILL, signal.SIGTERM))
            assert self.daemon.stop(how) in (0, -how), self.daemon.log()
            time.sleep(chance.uniform(0, 1))
            self.daemon.start()

    def stop_the_daemon(self, chance):
        self._pause(self.daemon.pid, chance.uniform(0, 2))

    def fill_the_disk(self, chance):
        ballast = self._drive.fill_up()
        time.sleep(chance.uniform(0, 2))
        ballast.unlink()

    def kill_the_agent(self, chance):
        with self.board.allowing_loss("agent_epoch"):
            assert self.agent.stop(signal.SIGKILL) == -signal.SIGKILL, self.agent.log()
            time.sleep(chance.uniform(0, 1))
            self.agent.start()

    def stop_the_agent(self, chance):
        self._pause(self.agent.pid, chance.uniform(0, 2))

    def _cut(self, seconds):
        self._host.cut()
        time.sleep(seconds)
        self._host.heal()

    def cut_the_network(self, chance):
        self._cut(chance.uniform(0, 1.5))

    def cut_it_past_the_grace(self, chance):
        with self.board.allowing_loss("agent_epoch"):
            self._cut(chance.uniform(1, 2) * GRACE)

    def rest(self, chance):
        time.sleep(chance.uniform(0, 5))
