"""The Hugging Face Trainer, with a resume from its own checkpoint."""

import pytest
import torch

from tests.training.recipes import ALL, EACH, Helpers
from tests.training.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::mtier.MTierWarning", "ignore:.*pin_memory")


def run(helpers, directory, resume=None):
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, *arguments, **options):
            helpers.pause(self.model, self.optimizer)
            with helpers.forward():
                return super().compute_loss(*arguments, **options)

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = helpers.model(transformers.GPT2LMHeadModel(config))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (32, 16))]
    arguments = transformers.TrainingArguments(
        directory,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=4,
        save_steps=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    optimizer = helpers.optimizer(model)
    Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train(resume)
    helpers.check()
    return model, optimizer


@pytest.mark.parametrize("names", [*EACH, ALL])
@pytest.mark.parametrize("bank", ["late"], indirect=True)
def test_a_run_and_its_resume_equal_the_baseline(bank, tmp_path, names):
    expected = run(Helpers(names, used=False), tmp_path / "plain")
    assert_same(run(Helpers(names), tmp_path / "first"), expected)
    for used in (True, False):
        resumed = run(
            Helpers(names, used), tmp_path / "again", str(tmp_path / "first/checkpoint-2")
        )
        assert_same(resumed, expected)
