import accelerate
import job
import torch


def train(resume):
    accelerator = accelerate.Accelerator(cpu=job.DEVICE == "cpu")
    model = job.network()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    if resume:
        accelerator.load_state(job.DIRECTORY / "saved")
    losses, batches = [], job.rows().to(accelerator.device).split(job.BATCH)
    for step in range(job.SAVED_AT if resume else 0, job.STEPS):
        loss = job.loss_of(model(batches[step]), batches[step])
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step + 1 == job.SAVED_AT:
            accelerator.save_state(job.DIRECTORY / "saved")
    return model, losses


job.main(train)
