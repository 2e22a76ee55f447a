"""Hungarian matching for all of a transformer's layers and images, with one copy to the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from swin_det.models.bypass import is_stock
from swin_det.models.stock_code import is_known_code
from swin_det.ops.uploads import upload


class Pairs(NamedTuple):
    """The M queries of each of L layers that learn an object. M is the same in every layer."""

    queries: Tensor  # [L, M], among those of all images
    objects: Tensor  # [L, M], among those of all images


def match(costs: Sequence[Tensor]) -> Pairs:
    """Match by each image's costs [L, Q, objects]. A layer's pairs go by image, then by query."""
    on_host = torch.cat(list(costs), 2).cpu().numpy()
    pairs, first = [], 0
    for image, (_, queries, count) in enumerate(each.shape for each in costs):
        found = [linear_sum_assignment(layer[:, first : first + count]) for layer in on_host]
        pairs.append(np.stack(found, 1) + np.array([image * queries, first])[:, None, None])
        first += count
    return Pairs(*upload(np.concatenate(pairs, 2), costs[0].device))


def query_labels(pairs: Pairs, labels: Tensor, queries: int, background: int) -> Tensor:
    """Return the label of each layer's queries [L, queries], from those of the objects."""
    everything = labels.new_full((len(pairs.queries), queries), background)
    return everything.scatter_(1, pairs.queries, labels[pairs.objects])


def is_unchanged(part: object, kind: type) -> bool:
    """Return whether an assigner or a sampler is of its class, with no method of a user's."""
    has_own_method = any(hasattr(kind, name) and callable(v) for name, v in vars(part).items())
    return isinstance(part, kind) and is_known_code(type(part)) and not has_own_method


def are_plain_means(*losses: tuple[Any, type[nn.Module]]) -> bool:
    """Return whether each loss is of its class, unwatched, and averaged as usual."""
    return all(is_stock(loss, kind) and loss.reduction == "mean" for loss, kind in losses)


def by_layer(losses: Tensor, count: Tensor) -> Sequence[Tensor]:
    """Return the sum of each layer's losses [L, ...] over a count, as mmdet averages them."""
    return (losses.flatten(1).sum(1) / (count + torch.finfo(torch.float32).eps)).unbind()


def named_by_layer(losses: dict[str, Sequence[Tensor]]) -> dict[str, Tensor]:
    """Return them under mmdet's names: the last layer's as they are, and then "d0." and so on."""
    named = {name: values[-1] for name, values in losses.items()}
    for layer in range(len(next(iter(losses.values()))) - 1):
        named |= {f"d{layer}.{name}": values[layer] for name, values in losses.items()}
    return named
