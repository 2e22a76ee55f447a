"""A prompt: the classes to find, each perhaps with other words than its name."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from swin_det.errors import InputError

PromptLike = str | Iterable[str] | Mapping[str, str]
Prompt = tuple[tuple[str, str], ...]  # each class's name and words; empty words are not stated


def as_prompt(given: PromptLike | None) -> Prompt:
    """Read `"cat, vest=reflective vest"`, a list of such entries, or a dict of names to words."""
    if given is None:
        return ()
    try:
        if isinstance(given, Mapping):
            pairs = list(given.items())
        else:
            entries = given.split(",") if isinstance(given, str) else given
            pairs = [entry.partition("=")[::2] for entry in entries if entry.strip()]
        prompt = tuple((name.strip(), words.strip()) for name, words in pairs)
    except (AttributeError, TypeError) as error:
        raise InputError(
            f"A prompt is text, or a list or a dict of text, not {given!r}."
        ) from error
    if not prompt or not all(name for name, _ in prompt):
        raise InputError(f'The prompt {given!r} lacks a name. Write "cat, vest=reflective vest".')
    name, count = Counter(name for name, _ in prompt).most_common(1)[0]
    if count > 1:
        raise InputError(f"The prompt names the class {name!r} twice.")
    return prompt


def with_words(classes: Sequence[str], *prompts: Iterable[Sequence[str]]) -> Prompt:
    """Give each class the words of the last prompt that states any for it, or else its name."""
    stated = {name: words for prompt in prompts for name, words in prompt if words}
    return tuple((name, stated.get(name) or name.replace("_", " ")) for name in classes)


def names_in(prompt: Iterable[Sequence[str]]) -> tuple[str, ...]:
    return tuple(name for name, _ in prompt)


def takes_no_prompt() -> InputError:
    return InputError(
        "--prompt is for a Grounding DINO in transformers' layout, or one trained from it. This "
        "model has fixed classes, among which `predict --classes` chooses."
    )
