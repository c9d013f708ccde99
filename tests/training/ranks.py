"""Run by torchrun: each helper under DDP or FSDP2, and a resume from a distributed checkpoint."""

import sys
import warnings

import pytest
import torch
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import mtier
from mtier.training.fitting._model_state import ModelState
from tests.harness import PATIENCE
from tests.training.recipes import ALL, EACH, Helpers
from tests.training.support import assert_same, batch, transformer

PARALLEL, DEVICE, DIRECTORY = sys.argv[1:]


def distribute(parallel, model):
    if parallel == "ddp":
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=init_device_mesh(DEVICE, (2,)))
    return model


def build(parallel, helpers):
    model = distribute(parallel, helpers.model(transformer(DEVICE)))
    return model, helpers.optimizer(model)


def train(helpers, model, optimizer, steps):
    losses = []
    for step in steps:
        torch.manual_seed(step)
        with helpers.forward():
            loss = model(batch(2 * step + distributed.get_rank(), DEVICE))
        loss.backward()
        if freed := helpers.pause(model, optimizer):
            shards = (p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())
            assert freed >= sum(shard.nbytes for shard in shards if shard.requires_grad)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    helpers.check()
    return losses


def state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


def compare(parallel, names, directory):
    plain = Helpers(names, used=False)
    baseline = build(parallel, plain)
    expected = train(plain, *baseline, range(4))

    helpers = Helpers(names)
    first = build(parallel, helpers)
    assert train(helpers, *first, range(2)) == expected[:2]
    checkpoint.save(state(*first), checkpoint_id=directory)
    for used in (True, False):
        helpers = Helpers(names, used)
        resumed = build(parallel, helpers)
        checkpoint.load(saved := state(*resumed), checkpoint_id=directory)
        set_state_dict(
            *resumed, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        del saved
        assert train(helpers, *resumed, range(2, 4)) == expected[2:]
        assert_same(state(*resumed), state(*baseline))
    print(f"{names}: the same as the baseline", flush=True)


def train_from_a_share():
    """DDP writes rank 0's weights over the others', which a share's views would not survive."""
    if distributed.get_rank() == 0:
        mtier.publish("start", transformer(DEVICE), "hbm")
    attached, helpers = transformer(DEVICE), Helpers("", used=False)
    mtier.attach("start", timeout=PATIENCE, into=attached)
    model = DistributedDataParallel(attached)
    losses = train(helpers, model, helpers.optimizer(model), range(2))
    assert losses == train(helpers, *build("ddp", helpers), range(2))


def fit(parallel):
    """Whether it comes before the wrapper or after, it moves only what the wrapper can spare."""
    helpers = Helpers("", used=False)
    baseline = build(parallel, helpers)
    expected = train(helpers, *baseline, range(3))
    for is_early in (False, True):
        model, kept = (
            transformer(DEVICE),
            ModelState(torch.empty(0, device=DEVICE).device, None, lambda: 100_000),
        )
        if is_early:
            kept.add(model), kept.limit(0)
        model = distribute(parallel, model)
        kept.add(model.requires_grad_(False)), kept.limit(0)  # as a GAN's loop does for a while
        model.requires_grad_()
        optimizer = helpers.optimizer(model)
        assert train(helpers, model, optimizer, range(3)) == expected
        assert kept.sizes()[:2] == (0, 0)
        assert kept.sizes().optimizer > kept.held() == 0
        kept.remove()
        assert_same(state(model, optimizer), state(*baseline))


def stream_trainable_weights():
    helpers = Helpers("", used=False)
    baseline = build("ddp", helpers)
    expected = train(helpers, *baseline, range(3))
    with pytest.raises(mtier.MTierInvalidArgumentError, match="before you wrap"):
        mtier.offload_weights(baseline[0], trainable=True)
    for as_view in (False, True):
        weights = mtier.offload_weights(model := transformer(DEVICE), trainable=True)
        model = DistributedDataParallel(model, gradient_as_bucket_view=as_view)
        optimizer = mtier.OffloadOptimizer(helpers.optimizer(model))
        assert train(helpers, model, optimizer, range(3)) == expected
        assert_same(model, baseline[0])
        with pytest.raises(mtier.MTierInvalidArgumentError, match="Delete the DDP wrapper"):
            weights.restore()


def main(parallel, directory):
    warnings.simplefilter("error", mtier.MTierWarning)
    distributed.init_process_group("gloo")
    if DEVICE == "cuda":
        torch.cuda.set_device(distributed.get_rank() % torch.cuda.device_count())
        torch.use_deterministic_algorithms(True)
        train_from_a_share()
    for names in (*EACH, ALL):
        if parallel == "fsdp2" and names == "weights":
            with pytest.raises(mtier.MTierInvalidArgumentError, match="sharded"):
                mtier.offload_weights(build(parallel, Helpers(names, used=False))[0])
        else:
            usable = names.replace("weights+", "") if parallel == "fsdp2" else names
            compare(parallel, usable, f"{directory}/{names}")
    fit(parallel)
    if parallel == "ddp":
        stream_trainable_weights()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(PARALLEL, DIRECTORY)
