import job
import transformers


def train(resume):
    data = [{"input_ids": row, "labels": row} for row in job.rows()]
    arguments = transformers.TrainingArguments(**job.trainer_options())
    trainer = transformers.Trainer(job.llama(), arguments, train_dataset=data)
    trainer.train(resume and f"{job.DIRECTORY}/checkpoint-{job.SAVED_AT}")
    return trainer.model, job.losses_of(trainer)


job.main(train)
