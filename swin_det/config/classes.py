"""Where a detector depends on its classes."""

from collections.abc import Iterator, Sequence
from typing import Any

from mmengine.config import Config

from swin_det.config.data import PHASES
from swin_det.config_dicts import datasets_of, nested_dicts, type_name
from swin_det.data.values import Id
from swin_det.errors import some_of
from swin_det.plugin.mask_head import COCO_CLASSES
from swin_det.prompts import Prompt, names_in, takes_no_prompt, with_words

from mmdet.datasets import CocoDataset

COCO_NAMES: tuple[str, ...] = CocoDataset.METAINFO["classes"]
_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
_OBJECT_PRIOR = 0.05


def set_classes(cfg: Config, classes: Sequence[str]) -> None:
    before = training_classes(cfg)
    for loss in _losses_with_class_weights(cfg.model):
        weights = loss["class_weight"]
        if set(classes) <= set(before) and len(weights) - len(before) in (0, 1):
            by_name = dict(zip(before, weights, strict=False))
            loss["class_weight"] = [*map(by_name.get, classes), *weights[len(before) :]]
    set_class_count(cfg.model, len(classes))
    for phase in PHASES:
        for dataset in datasets_of(cfg, phase):
            dataset["metainfo"] = dict(classes=tuple(classes))


def _losses_with_class_weights(model: Any) -> list[dict[str, Any]]:
    losses = {id(loss): loss for head, _ in counted_heads(model) if (loss := head.get("loss_cls"))}
    return [loss for loss in losses.values() if isinstance(loss.get("class_weight"), list | tuple)]


def training_classes(cfg: Config) -> tuple[str, ...]:
    """Return the names that the training set lists, if any."""
    datasets = datasets_of(cfg, "train")
    return tuple((datasets[0].get("metainfo") or {}).get("classes", ())) if datasets else ()


def follow_class_order(cfg: Config, order: tuple[str, ...]) -> None:
    """Put the config's classes in this order, if they are the same ones."""
    classes = training_classes(cfg)
    if classes != order and sorted(classes) == sorted(order):
        set_classes(cfg, order)


def counted_heads(model: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each head that classifies objects, and the key of its number of classes. Heads that
    propose regions or label stuff have classes of their own."""
    apart = [node.get(key) for node in nested_dicts(model) for key in ("semantic_head", "rpn_head")]
    others = set(map(id, nested_dicts(apart)))
    for node in nested_dicts(model):
        if not node.get("num_stuff_classes") and id(node) not in others:
            yield from ((node, key) for key in node.keys() & {"num_classes", "num_things_classes"})


def set_class_count(model: dict[str, Any], count: int) -> None:
    for head, key in counted_heads(model):
        # A softmax lists a weight for each class, and a last one for the background. Weights that
        # differ by class are left for the user to set.
        weights = (head.get("loss_cls") or {}).get("class_weight") or []
        if len(weights) == head[key] + 1 and len(set(weights[:-1])) == 1:
            head["loss_cls"]["class_weight"] = [weights[0]] * count + [weights[-1]]
        head[key] = count
    for node in nested_dicts(model):
        if type_name(node) == "FCNMaskHead":
            node["type"] = "FewClassMaskHead"
        if type_name(node) == "RPNHead" and count < COCO_CLASSES:
            # Spares a short run the steps in which the RPN learns that most anchors are empty.
            prior = dict(type="Normal", name="rpn_cls", std=0.01, bias_prob=_OBJECT_PRIOR)
            init_cfg = dict(type="Normal", layer="Conv2d", std=0.01, override=prior)
            node.setdefault("init_cfg", init_cfg)


def takes_prompts(model: Any) -> bool:
    return "prompt" in model


def set_prompt(model: Any, classes: Sequence[str], asked: Prompt) -> None:
    """Have a text model find these classes, or else its own, by the words known for them."""
    if takes_prompts(model):
        model["prompt"] = list(
            with_words(classes or names_in(model["prompt"]), model["prompt"], asked)
        )
    elif asked:
        raise takes_no_prompt()


def describe_prompt(model: Any) -> str | None:
    entries = (
        name if name == words else f"{name}={words}" for name, words in model.get("prompt", ())
    )
    return f"Prompt: {some_of(entries, 20)}." if takes_prompts(model) else None


def category_ids_of(classes: Sequence[str], recorded: Any) -> list[Id]:
    """Return the ids recorded in training, else COCO's for COCO's classes, else numbers from 1."""
    ids = dict(recorded)
    if not ids and tuple(classes) == COCO_NAMES:
        ids = dict(zip(classes, _COCO_IDS, strict=True))
    if not ids.keys() >= set(classes):  # as for another prompt, whose numbers could clash with them
        ids = {}
    return [ids.get(name, number) for number, name in enumerate(classes, 1)]
