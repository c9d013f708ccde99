import math

from tests.end_to_end.support import listing


def state(daemon, bank=0):
    return listing(daemon, "banks")[bank]["state"]


def holding(agent, worker, figure="leased_bytes"):
    """What a client has at the agent, by the agent's own account."""
    return sum(row[figure] for row in listing(agent, "clients") if row["pid"] == worker.pid)


def holders(agent, worker):
    """How many links to the agent a client has."""
    return sum(row["pid"] == worker.pid for row in listing(agent, "clients"))


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def drop(data):
    middle = len(data) // 2
    return data[:middle] + data[middle + 1 :]


class Damage:
    """A Relay's `tamper`. It harms the first `times` pieces of a size in `sizes` that go `ways`."""

    def __init__(self, harm, *, ways, sizes, times=math.inf):
        self.done = 0
        self._harm, self._ways, self._sizes, self._times = harm, ways, sizes, times

    def __call__(self, data, to_agent):
        way = "out" if to_agent else "back"
        if way not in self._ways or len(data) not in self._sizes or self.done >= self._times:
            return data
        self.done += 1
        return self._harm(data)
