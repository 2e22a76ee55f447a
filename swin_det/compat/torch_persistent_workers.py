"""End a data loader's persistent workers. torch 2.6 to 2.14 have no call for it, and leave it to
the cycle collector, which then stalls the program for five seconds a worker."""

from torch.utils.data import DataLoader


def end(loader: DataLoader) -> None:
    if shut_down := getattr(loader._iterator, "_shutdown_workers", None):
        shut_down()
        loader._iterator = None
