import importlib
import os

import datasets
import job
import peft
import tokenizers
import transformers
import trl

if "FAKE_CUDA_CLOCK" in os.environ:  # the simulated GPU cannot run Triton's kernels
    importlib.import_module("trl.kernels.chunked_logprob")._TRITON_AVAILABLE = False
# The loss's buffer would otherwise outweigh so small a model.
trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = job.VOCABULARY


def train(resume):
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(job.VOCABULARY)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="w2", pad_token="w0"
    )
    options = job.trainer_options() | {"bf16": False, "pad_to_multiple_of": 1}
    trainer = trl.SFTTrainer(
        job.llama(),
        trl.SFTConfig(**options, gradient_checkpointing="checkpointing" in job.VARIANT),
        train_dataset=datasets.Dataset.from_dict({"input_ids": job.rows().tolist()}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"),
    )
    trainer.train(resume and f"{job.DIRECTORY}/checkpoint-{job.SAVED_AT}")
    return trainer.model, job.losses_of(trainer)


job.main(train)
