"""Three jobs for a GPU, and what each way of saving memory costs them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mtier
from bench.gpu_steps import Cost, blocks, cost_of, idle_bytes
from bench.measure import Effort

_LLAMA_3_2_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
_TINY_LLAMA = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
}
_TINY_RESNET = {"depths": [1, 1], "hidden_sizes": [32, 64], "embedding_size": 16}


class Job(NamedTuple):
    """Its step is forward and backward. The gradients accumulate, so they always take memory."""

    model: nn.Module
    #: What a user would checkpoint.
    layers: Sequence[nn.Module]
    loss: Callable[[], torch.Tensor]

    def step(self, around: Any = None) -> None:
        with around or contextlib.nullcontext():
            loss = self.loss()
        loss.backward()  # type: ignore[no-untyped-call]

    def cost(self, effort: Effort, around: Any = None) -> Cost:
        """Its peak counts all the tensors on the GPU."""
        idle_bytes()
        return cost_of(functools.partial(self.step, around), 0, effort)

    def checkpointed(self, count: int, effort: Effort) -> Cost:
        """With the first so many layers checkpointed."""
        with contextlib.ExitStack() as undo:
            for layer in self.layers[:count]:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
                undo.callback(delattr, layer, "forward")
            return self.cost(effort)

    @contextlib.contextmanager
    def fitted(self, budget: int | str | None) -> Iterator[None]:
        idle_bytes()
        fitted = mtier.fit(self.model, budget)
        try:
            torch.cuda.reset_peak_memory_stats()
            yield
        finally:
            fitted.remove()

    def least(self) -> int:
        """The budget that `fit` names when it is given too little."""
        try:
            with self.fitted("64KiB"):
                self.step()
        except mtier.MTierOutOfMemoryError as error:
            number, unit = re.findall(r"would do is ([\d.]+) (\w)", str(error))[0]
            return int(float(number) * 1024 ** "BKMG".index(unit))
        raise AssertionError("fit has met a budget that it cannot")


def mlp_blocks(effort: Effort) -> Job:
    model, tokens = blocks(effort)
    tokens.requires_grad_()
    return Job(model, list(model), lambda: model(tokens).sum())


def llama(effort: Effort) -> Job:
    transformers = importlib.import_module("transformers")
    sizes = _TINY_LLAMA if effort.quick else _LLAMA_3_2_1B
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**sizes, use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (2, effort.count(512, 64)))
    return Job(model, model.model.layers, lambda: model(tokens, labels=tokens).loss)


def resnet(effort: Effort) -> Job:
    transformers = importlib.import_module("transformers")
    config = transformers.ResNetConfig(num_labels=1000, **(_TINY_RESNET if effort.quick else {}))
    with torch.device("cuda"):
        model = transformers.ResNetForImageClassification(config)
        images = torch.randn(effort.count(64, 4), 3, *[effort.count(224, 64)] * 2)
        labels = torch.randint(config.num_labels, images.shape[:1])
    layers = [layer for stage in model.resnet.encoder.stages for layer in stage.layers]
    return Job(model, layers, lambda: model(images, labels=labels).loss)
