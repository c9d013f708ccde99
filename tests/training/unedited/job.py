"""What the scripts here share. None of them knows of mtier.

Each is run as `SCRIPT DEVICE DIRECTORY [VARIANT]`. It trains for four steps, and saves after two.
It then resumes from there with a new model.
"""

import gc
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

DEVICE, DIRECTORY, VARIANT = sys.argv[1], Path(sys.argv[2]), "".join(sys.argv[3:])
STEPS, SAVED_AT = 4, 2
VOCABULARY, LENGTH, BATCH = 64, 128, 4
WIDTH, LAYERS = 64, 4
if "large" in VARIANT:  # its weights outweigh its activations
    WIDTH, LAYERS, LENGTH, BATCH = 512 if "very" in VARIANT else 256, 8, 8, 2
if "batch" in VARIANT:  # so that activations outweigh the code that a CPU loads
    BATCH = 128

# MKL's first call can be inexact if several threads make it (PyTorch issue 188792).
torch.set_num_threads(1)
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)


def rows():
    generator = torch.Generator().manual_seed(0)
    return torch.randint(VOCABULARY, (2 * STEPS * BATCH, LENGTH), generator=generator)


class Block(nn.Sequential):
    def __init__(self):
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        super().__init__(nn.LayerNorm(WIDTH), up, nn.GELU(), nn.Dropout(0.1), down)

    def forward(self, x):
        return x + super().forward(x)


def network():
    blocks = (Block() for _ in range(LAYERS))
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


def loss_of(logits, tokens):
    return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        attention_dropout=0.1,
    )
    return transformers.LlamaForCausalLM(config)


def trainer_options():
    return {
        "output_dir": DIRECTORY,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": 2,
        "max_steps": STEPS,
        "save_steps": SAVED_AT,
        "logging_steps": 1,
        "use_cpu": DEVICE == "cpu",
        "report_to": [],
        "disable_tqdm": True,
    }


def losses_of(trainer):
    return [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history if "loss" in log]


def main(train):
    """`train(resume)` returns a model and its losses."""
    results = []
    for resume in (False, True):
        torch.manual_seed(0)
        model, losses = train(resume)
        weights = {
            name: (each.to_local() if hasattr(each, "to_local") else each).detach().cpu().clone()
            for name, each in model.named_parameters()
        }
        results.append({"weights": weights, "losses": losses})
        del model
        gc.collect()
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0
    # Such as cuBLAS's workspace, which no plan can do without.
    floor = torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
    outcome = {"results": results, "peak": peak, "floor": floor}
    torch.save(outcome, DIRECTORY / f"rank-{os.environ.get('RANK', '0')}.pt")
