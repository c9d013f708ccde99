"""Moves a tensor, and then a whole model, into a bank and back.

Run it with: mtierctl run -- python examples/offload.py
"""

import torch

import mtier


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensor = torch.randn(1024, 1024, device=device)
    expected = tensor.cpu().clone()

    # The copy overlaps whatever runs next. The tensor's memory is free once the copy has ended.
    remote = mtier.offload(tensor, non_blocking=True)
    del tensor
    print(remote)

    # Start fetching early, and wait only when the tensor is needed.
    remote.prefetch(non_blocking=True)
    back = remote.wait()
    assert back is not None
    assert torch.equal(back.cpu(), expected)

    # A whole state_dict moves as one transfer.
    model = torch.nn.Linear(512, 512, device=device)
    parked = mtier.offload_many(model.state_dict())
    print(f"{mtier.memory_allocated():,} bytes are in bank {parked['weight'].bank_id}")
    model.load_state_dict(mtier.prefetch_many(parked))
    print(f"Everything came back to the {device}; {mtier.memory_allocated()} bytes are left")


if __name__ == "__main__":
    main()
