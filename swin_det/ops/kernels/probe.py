"""The smallest kernel. Launching it shows whether Triton can compile and load code here."""

import torch
import triton
import triton.language as tl


@triton.jit
def _store_one(target: tl.tensor) -> None:
    tl.store(target, 1.0)


def launch(device: torch.device) -> None:
    target = torch.empty(1, device=device)
    with torch.cuda.device_of(target):
        _store_one[(1,)](target)
