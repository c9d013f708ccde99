"""Plain PyTorch, with a frozen reference model if the variant says so."""

import job
import torch

# The simulated GPU cannot run the kernels that Inductor makes.
BACKEND = "inductor" if job.DEVICE == "cpu" else "aot_eager"


def train(resume):
    model = job.network().cuda() if job.DEVICE == "cuda" else job.network()
    reference = job.network().to(job.DEVICE) if "reference" in job.VARIANT else None
    optimizer = torch.optim.AdamW(model.parameters())
    if resume:
        saved = torch.load(job.DIRECTORY / "saved.pt", map_location="cpu")
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])

    def learn(tokens):
        loss = job.loss_of(forward(tokens), tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    forward = model
    if "compiled layers" in job.VARIANT:
        for layer in model:
            layer.compile(backend=BACKEND)
    if "compiled model" in job.VARIANT:
        forward = torch.compile(model, backend=BACKEND)
    if "compiled step" in job.VARIANT:
        learn = torch.compile(learn, backend=BACKEND)
    losses, batches = [], job.rows().to(job.DEVICE).split(job.BATCH)
    for step in range(job.SAVED_AT if resume else 0, job.STEPS):
        if reference:
            with torch.no_grad():
                losses.append(reference(batches[step]).mean().item())
        losses.append(learn(batches[step]))
        if step + 1 == job.SAVED_AT:
            torch.save([model.state_dict(), optimizer.state_dict()], job.DIRECTORY / "saved.pt")
    return model, losses


job.main(train)
