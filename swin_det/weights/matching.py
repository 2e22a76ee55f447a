"""Compare a file's weights with a model's, so that random weights never pass for loaded ones."""

from collections.abc import Mapping

from torch import Tensor

from swin_det.errors import some_of


def describe_mismatch(wanted: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> str:
    """Say what is missing, left over or of another shape. Empty when the two fit exactly."""
    kinds = {
        "not in the file": [name for name in wanted if name not in given],
        "not in the model": [name for name in given if name not in wanted],
        "of another shape": [
            f"{name} (file {list(given[name].shape)}, model {list(value.shape)})"
            for name, value in wanted.items()
            if name in given and given[name].shape != value.shape
        ],
    }
    return "; ".join(f"{kind}: {some_of(names, 3)}" for kind, names in kinds.items() if names)
