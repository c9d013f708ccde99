import job
import torch
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def state_of(model, optimizer):
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer)))


def train(resume):
    model = job.network()
    if "ddp" in job.VARIANT:
        model = torch.nn.parallel.DistributedDataParallel(model.to(job.DEVICE))
    else:
        mesh = init_device_mesh(job.DEVICE, (distributed.get_world_size(),))
        for module in (*list(model)[1:-1], model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    if resume:
        checkpoint.load(saved := state_of(model, optimizer), checkpoint_id=job.DIRECTORY / "saved")
        set_state_dict(model, optimizer, **saved)
        del saved
    losses, batches = [], job.rows().to(job.DEVICE).split(job.BATCH)[distributed.get_rank() :: 2]
    for step in range(job.SAVED_AT if resume else 0, job.STEPS):
        loss = job.loss_of(model(batches[step]), batches[step])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step + 1 == job.SAVED_AT:
            checkpoint.save(state_of(model, optimizer), checkpoint_id=job.DIRECTORY / "saved")
    return model, losses


distributed.init_process_group("gloo")
if job.DEVICE == "cuda":
    torch.cuda.set_device(distributed.get_rank() % torch.cuda.device_count())
job.main(train)
distributed.destroy_process_group()
