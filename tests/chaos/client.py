"""One client's life: it stores, reads back and shares at random, and checks every byte."""

import collections
import random

import torch

import mtier
from tests.chaos.board import CLIENTS, Board, disturbed
from tests.end_to_end.worker import pattern

BANKS = ("hbm", "ram", "ssd", "far")
MOST_HELD = 12
AWAY = (mtier.MTierServiceUnavailableError, mtier.MTierDataLossError)


class Client:
    def __init__(self, board, slot, seed):
        self.board = Board.open(board)
        self.slot = slot
        self.random = random.Random(seed)
        self.held = []
        self.published = {}
        self.counts = collections.Counter()

    def live(self):
        """Until the board says that it is over. Returns what happened."""
        acts = {self.store: 8, self.read: 10, self.publish: 1, self.attach: 2, self.trim: 1}
        while not self.board.over:
            self.random.choices(list(acts), list(acts.values()))[0]()
            self.board.steps[self.slot] += 1
        for entry in list(self.held):
            self.check(entry)
        for name in list(self.published):
            self.check_share(name)
        return self.counts

    def anything(self):
        seed = self.random.getrandbits(40)
        return seed, pattern(8 * self.random.randint(1, 1 << self.random.randint(1, 18)), seed)

    def refused(self, error):
        """Nothing is lost by that: the caller still has its tensor."""
        assert self.board.agent_epoch or not isinstance(error, mtier.MTierDataLossError), error
        self.counts[f"refused, {type(error).__name__}"] += 1

    def store(self):
        if len(self.held) >= MOST_HELD:
            self.read()
            return
        made = [self.anything() for _ in range(self.random.choice((1, 1, 1, 4)))]
        tensors, epoch = [tensor for _, tensor in made], self.board.agent_epoch
        try:
            remotes = mtier.offload_many(
                tensors, self.random.choice(BANKS), non_blocking=self.random.random() < 0.5
            )
            for remote in remotes:
                remote.wait()
        except (mtier.MTierOutOfMemoryError, *AWAY) as error:
            self.refused(error)
            return
        self.held += [(remote, seed, epoch) for remote, (seed, _) in zip(remotes, made)]

    def read(self):
        if self.held:
            entry = self.held.pop(self.random.randrange(len(self.held)))
            # Some stay for long, so that faults find them.
            if self.check(entry) and (entry[1] % 4 == 0) == (self.random.random() < 0.999):
                self.held.append(entry)

    def check(self, entry):
        remote, seed, epoch = entry
        bank = BANKS[remote.bank_id]
        try:
            back = remote.prefetch(reuse=True)
        except AWAY:
            if bank != "far" or not disturbed(epoch, self.board.agent_epoch):
                raise
            self.counts["tensors lost with the agent"] += 1
            return False
        assert torch.equal(back, pattern(remote.size, seed)), f"wrong bytes from {bank}"
        self.counts[f"tensors checked, {bank}"] += 1
        return True

    def publish(self):
        bank = self.random.choice(BANKS)
        name = f"{self.slot}-{bank}"
        if name in self.published:
            self.check_share(name)
        seed, tensor = self.anything()
        epoch = self.board.daemon_epoch
        try:
            mtier.publish(name, {"seed": seed, "data": tensor}, bank, replace=True)
        except (mtier.MTierOutOfMemoryError, *AWAY) as error:
            if isinstance(error, AWAY):
                self.published.pop(name, None)  # it may have been published all the same
            self.refused(error)
            return
        self.published.pop(name, None)
        for share in mtier.shares():
            if share.name == name and share.bank != "far":
                self.published[name] = (seed, share.bank, epoch)

    def check_share(self, name):
        seed, bank, epoch = self.published[name]
        found = self.attach(name)
        if found != seed:
            # An agent's older version shows once the one that hid it has gone.
            assert bank != "ssd", f"{name} is {found}, and not {seed}"
            assert disturbed(epoch, self.board.daemon_epoch), f"{name} is {found}, and not {seed}"
            self.counts["shares lost with the daemon"] += 1
            del self.published[name]

    def attach(self, name=None):
        """Returns its seed, or None."""
        name = name or f"{self.random.randrange(CLIENTS)}-{self.random.choice(BANKS)}"
        try:
            state = mtier.attach(name, device="cpu")
        except mtier.MTierNotFoundError:
            return None
        except AWAY as error:
            return self.refused(error)
        assert torch.equal(state["data"], pattern(len(state["data"]), state["seed"])), name
        self.counts["shares checked"] += 1
        return state["seed"]

    def trim(self):
        mtier.memory.clear_cache()
