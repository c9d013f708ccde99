"""Random programs give the same values with each helper as without it."""

import contextlib
import copy
import io
import random

import pytest
import torch
from torch import nn

import mtier
from tests.training.support import assert_same, everything
from tests.training.test_optimizer import stepping_whole

pytestmark = pytest.mark.filterwarnings("ignore::mtier.MTierWarning")

SIDE = 8
VIEWS = [
    lambda t: t,
    lambda t: t.data,
    lambda t: t.t(),
    lambda t: t[1::2],
    lambda t: t.unsafe_chunk(2)[-1],
    lambda t: t.reshape(-1, 2).t() if t.numel() % 2 == 0 else t,
    lambda t: t.contiguous(),
    lambda t: torch.dropout(t, 0.5, False),
]


class Job:
    """Each action chooses by `dice` alone, so that two jobs of one seed do the same."""

    def __init__(self, seed, device, helper):
        self.dice, self.device, self.helper = random.Random(seed), device, helper
        torch.manual_seed(seed)
        self.model = model = nn.Sequential(*(nn.Linear(SIDE, SIDE) for _ in range(6))).to(device)
        first, second, third, fourth = self.dice.sample(list(model[1:]), 4)
        second.weight = first.weight
        fourth.weight.data = third.weight.data.t()
        for layer in (first, third, fourth):
            layer.weight.requires_grad_(False)
        learning = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(learning, foreach=self.dice.random() < 0.5)
        if helper in ("buckets", "whole"):
            inner = stepping_whole(self.optimizer) if helper == "whole" else self.optimizer
            self.optimizer = mtier.OffloadOptimizer(inner, bucket_bytes=SIDE * SIDE)
        self.weights, self.views, self.saved, self.seen = None, [], [], []
        self.switch(), self.step(), self.save()

    def switch(self):
        if self.helper == "park":
            mtier.park(self.model, self.optimizer).restore()
        elif self.weights is not None:
            self.weights = self.weights.restore()
        elif self.helper == "weights":
            self.weights = mtier.offload_weights(self.model)

    def step(self):
        with everything() if self.helper == "activations" else contextlib.nullcontext():
            loss = self.model(torch.eye(SIDE, device=self.device)).square().mean()
        loss.backward()
        self.optimizer.step(), self.optimizer.zero_grad()
        self.seen.append(loss.item())

    def view(self):
        state = self.optimizer.state_dict()["state"].values()
        sources = [
            [layer.weight.detach() for layer in self.model],
            [t for t in self.model.state_dict().values() if t.dim() == 2],
            [own["exp_avg"] for own in state if own["exp_avg"].dim() == 2],
            [own["exp_avg"] for p, own in self.optimizer.state.items() if p.dim() == 2],
            self.views or [self.model[0].weight.data],
        ]
        self.views.append(self.dice.choice(VIEWS)(self.dice.choice(self.dice.choice(sources))))

    def write(self):
        self.view()
        self.dice.choice(self.views).mul_(self.dice.uniform(0.5, 1.5))

    def drop(self):
        self.seen += [view.clone() for view in self.views]
        self.views = self.dice.sample(self.views, len(self.views) // 2)

    def save(self):
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file := io.BytesIO())
        self.saved.append(file.getvalue())
        self.seen.append(torch.load(io.BytesIO(file.getvalue())))

    def load(self):
        weights, state = torch.load(io.BytesIO(self.dice.choice(self.saved)))
        self.model.load_state_dict(weights), self.optimizer.load_state_dict(state)

    def run(self):
        actions = [self.switch, self.step, self.view, self.write, self.drop, self.save, self.load]
        for _ in range(30):
            self.dice.choice(actions)()
        self.drop()
        return self.seen, copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()])


@pytest.mark.parametrize("helper", ["weights", "buckets", "whole", "park", "activations"])
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.full)])
def test_a_random_program_cannot_tell(connect, disk, device, helper, seeds):
    for seed in seeds:
        if seed % 2 == 0 and seed < seeds.start + 4:
            connect(disk if seed % 4 else "kind=host,size=64MiB,reserve=0")
        assert_same(Job(seed, device, helper).run(), Job(seed, device, None).run(), (seed,))
