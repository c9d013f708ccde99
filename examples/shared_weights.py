"""Several workers generate text from one copy of a pretrained model.

Run it with: mtierctl run -- python examples/shared_weights.py
It needs the transformers package, and downloads distilgpt2 (350 MB) the first time.
"""

from __future__ import annotations

import multiprocessing
import re
from pathlib import Path
from typing import Any

import torch
import transformers

import mtier

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The memory of a GPU is", "Once upon a time", "The best way to share is"]


def generate(model: Any, prompt: str) -> str:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = model.generate(
        **tokenizer(prompt, return_tensors="pt"),
        max_new_tokens=12,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
    )
    return str(tokenizer.decode(tokens[0]))


def own_memory() -> int:
    """The bytes that this process shares with no other."""
    found = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024


def serve(prompt: str) -> tuple[str, int]:
    torch.set_num_threads(1)
    config = transformers.AutoConfig.from_pretrained(MODEL)
    with torch.device("meta"):  # no memory, and no time spent on random weights
        model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    before = own_memory()
    mtier.attach("distilgpt2", timeout=60, into=model)
    return generate(model.eval(), prompt), own_memory() - before


def main() -> None:
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    expected = [generate(model, prompt) for prompt in PROMPTS]
    mtier.publish("distilgpt2", model, replace=True, keep=False)
    del model
    size = next(share.size_bytes for share in mtier.shares() if share.name == "distilgpt2")
    print(f"Published {size / 2**20:.0f} MiB of weights.")

    with multiprocessing.get_context("spawn").Pool(len(PROMPTS), maxtasksperchild=1) as workers:
        answers = workers.map(serve, PROMPTS, chunksize=1)
    for text, memory in answers:
        print(f"A worker that took {memory / 2**20:.0f} MiB of its own says: {text!r}")
    if [text for text, _ in answers] != expected:
        raise SystemExit("A worker's text differs from the publisher's.")
    print("Each text equals the publisher's own.")


if __name__ == "__main__":
    main()
