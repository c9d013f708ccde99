import job
import lightning
import torch


class Model(lightning.LightningModule):
    """It has no forward of its own."""

    def __init__(self):
        super().__init__()
        self.embedding, *blocks, self.head = job.network()
        self.blocks = torch.nn.ModuleList(blocks)
        self.losses = []

    def validation_step(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        loss = job.loss_of(self.head(x), tokens)
        self.losses.append(loss.item())
        return loss

    training_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train(resume):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(job.DIRECTORY, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator=job.DEVICE,
        devices=1,
        max_steps=job.STEPS,
        limit_train_batches=job.SAVED_AT,
        limit_val_batches=1,
        gradient_clip_val=0.1,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
    )
    model, data = Model(), torch.utils.data.DataLoader(job.rows(), job.BATCH)
    trainer.fit(model, data, data, ckpt_path=job.DIRECTORY / "epoch=0.ckpt" if resume else None)
    return model, model.losses


job.main(train)
