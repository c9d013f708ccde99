"""A fitted job stays within its budget from the first step, whatever the steps are."""

import gc
import re

import pytest
import torch
from torch import nn

import mtier
from tests.harness import KIB, MIB
from tests.training import support
from tests.training.support import assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]


def in_use(figure="current"):
    return torch.cuda.memory_stats().get(f"active_bytes.all.{figure}", 0)


def tokens(length=64, rows=16):
    return torch.randint(support.VOCABULARY, (rows, length), device="cuda")


def learn(model, *shape):
    (loss := model(tokens(*shape))).backward()
    return loss.item()


class Run:
    """A job's results, and its peak above what the process held before."""

    def __init__(self, step, room=None, make=None, steps=5):
        gc.collect()
        torch.cuda.synchronize()
        idle = in_use()
        model = (make or support.transformer)("cuda", layers=6)
        optimizer = torch.optim.AdamW(model.parameters())
        torch.cuda.reset_peak_memory_stats()
        fitted = room and mtier.fit(model, idle + int(room))
        self.results, self.moved = [], []
        try:
            for number in range(steps):
                self.results.append(step(model, number))
                optimizer.step()
                optimizer.zero_grad()
                self.moved.append(fitted and fitted._job.values.stats.offloaded_bytes)
            self.peak, self.report = in_use("peak") - idle, str(fitted)
        finally:
            fitted and fitted.remove()
        self.results.append({name: each.cpu() for name, each in model.state_dict().items()})


def same_steps(model, _):
    return learn(model)


def other_lengths(model, number):
    return learn(model, (32, 24, 64, 40, 64)[number])


def other_batches(model, number):
    return learn(model, 64, (4, 4, 4, 16, 12)[number])


def branches(model, number):
    blocks = model.blocks
    model.blocks = blocks[:2] if number < 3 else blocks
    try:
        return learn(model)
    finally:
        model.blocks = blocks


def accumulation(model, _):
    return [learn(model) for _ in range(2)]


def two_passes_for_one_backward(model, number):
    loss = sum(model(tokens(48)) for _ in range(1 + (number > 2)))
    loss.backward()
    return loss.item()


def evaluation_between(model, number):
    with torch.no_grad():
        model.eval()
        seen = [model(tokens(length)).item() for length in (1, 2, 3, 64) if number > 1]
        model.train()
    return seen, learn(model)


def autocast(model, _):
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens())
    loss.backward()
    return loss.item()


def a_side_stream(model, _):
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        loss = learn(model)
    torch.cuda.current_stream().wait_stream(side)
    return loss


def other_tensors_grow(model, number):
    model.kept = torch.ones(number * MIB // 8, device="cuda")
    return learn(model)


@pytest.mark.parametrize(
    "step",
    [
        *(same_steps, other_lengths, other_batches, branches, accumulation, autocast),
        *(two_passes_for_one_backward, evaluation_between, a_side_stream, other_tensors_grow),
    ],
)
def test_the_budget_holds_and_the_results_are_the_same(ram, device, step):
    plain = Run(step)
    fitted = Run(step, room := plain.peak * 0.45)
    assert fitted.peak <= room
    assert_same(fitted.results, plain.results)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_model_that_checkpoints(ram, device, reentrant):
    def make(device, **options):
        return support.transformer(device, reentrant=reentrant, **options)

    plain = Run(same_steps, make=make)
    fitted = Run(same_steps, room := plain.peak * 0.8, make)
    assert fitted.peak <= room
    assert_same(fitted.results, plain.results)


def test_a_job_that_fits_anyway_moves_nothing(ram, device):
    plain = Run(same_steps)
    tight, roomy = (Run(same_steps, room) for room in (1.02 * plain.peak, 4 * plain.peak))
    assert tight.moved[-1] == tight.moved[0]
    assert roomy.moved[-1] == 0
    assert "It fits, so nothing moves or is recomputed." in tight.report


def test_too_little_is_refused_with_the_least_that_would_do(ram, device):
    plain, idle = Run(same_steps), in_use()
    with pytest.raises(mtier.MTierOutOfMemoryError, match="the least that would do") as refusal:
        Run(same_steps, 64 * KIB)
    least = float(re.findall(r"would do is ([\d.]+) MiB", str(refusal.value))[0]) * MIB - idle
    del refusal
    fitted = Run(same_steps, least)
    assert 0.8 * least < fitted.peak <= least < plain.peak / 3
    assert_same(fitted.results, plain.results)


def test_a_full_bank_is_named_as_the_cause(connect, device):
    connect("name=ram,kind=host,size=2MiB,reserve=0")
    room = Run(same_steps).peak / 2
    with (
        pytest.warns(mtier.MTierWarning, match="stay resident"),
        pytest.raises(mtier.MTierOutOfMemoryError, match="the bank refused"),
    ):
        Run(same_steps, room)


def test_the_report_gives_the_peak_what_moves_the_cost_and_what_more_would_buy(ram, device):
    fitted = Run(same_steps, Run(same_steps).peak / 2)
    peak = float(re.findall(r"peak is ([\d.]+) MiB, down from", fitted.report)[0]) * MIB
    assert peak - in_use() == pytest.approx(fitted.peak, rel=0.2)
    assert re.search(r"stays +moves +recomputed\nactivations ", fitted.report)
    assert re.search(r"should add [\d.]+ ms .*\nWith [\d.]+ MiB it would add", fitted.report)
    assert len(fitted.report.splitlines()) <= 10


def test_the_programs_own_peak_is_not_disturbed(ram, device):
    model = support.transformer(device)
    mtier.fit(model)
    torch.empty(64 * MIB, dtype=torch.uint8, device=device)
    learn(model)
    assert torch.cuda.max_memory_allocated() >= 64 * MIB
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_generating_between_steps(ram, device):
    transformers = pytest.importorskip("transformers")

    def make(device, layers):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 4}
        sizes |= {"vocab_size": support.VOCABULARY, "num_hidden_layers": layers}
        config = transformers.LlamaConfig(**sizes)
        return transformers.LlamaForCausalLM(config).to(device)

    def step(model, _):
        text = model.generate(tokens(8, 2), max_new_tokens=2, do_sample=True, pad_token_id=0)
        (loss := model(given := tokens(), labels=given, use_cache=False).loss).backward()
        return text.tolist(), loss.item()

    plain = Run(step, make=make, steps=3)
    fitted = Run(step, room := plain.peak / 2, make, steps=3)
    assert fitted.peak <= room
    assert_same(fitted.results, plain.results)


def test_evaluating_before_the_first_step_brings_no_weights_back(ram, device):
    idle = in_use()
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(24)))
    torch.cuda.reset_peak_memory_stats()
    mtier.fit(model, idle + 16 * MIB, device=device)
    for learns in (False, False, True, True, False):
        with torch.set_grad_enabled(learns):
            loss = model(torch.ones(64, 512, device=device)).sum()
        if learns:
            loss.backward()
    assert in_use("peak") <= idle + 16 * MIB


def test_autocasts_casts_of_the_weights_are_allowed_for(ram, device):
    idle = in_use()
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(24)))
    torch.cuda.reset_peak_memory_stats()
    mtier.fit(model, idle + 28 * MIB, device=device)
    for _ in range(4):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(torch.ones(4, 512, device=device)).sum()
        loss.backward()
        model.zero_grad()
    assert in_use("peak") <= idle + 28 * MIB


def test_without_autocast_the_state_is_back_by_the_second_step(ram, device):
    idle = in_use()
    blocks = (nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64)) for _ in range(12))
    model = nn.Sequential(*blocks).to(device)
    job = mtier.fit(model, idle + 12 * MIB)._job
    limits = []
    for _ in range(2):
        model.zero_grad()
        model(torch.ones(512, 64, device=device)).sum().backward()
        limits.append(job.state.most)
    assert limits[0] < sum(job.state.sizes()) <= limits[1]
