"""The text side of Grounding DINO: from the words of each class to BERT's features."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from swin_det.errors import InputError, import_extra

_MAX_KEPT = 32  # prompts


class Caption(NamedTuple):
    """Some classes' words as one text: "[CLS] cat . reflective vest . [SEP]"."""

    features: Tensor  # [T, C]
    positions: Tensor  # [T], within each phrase
    may_attend: Tensor  # [T, T]: the pairs within one phrase
    tokens: list[list[int]]  # the places of each class's words


class TextEncoder(nn.Module):
    """A frozen BERT. Its vocabulary is a buffer, so a checkpoint needs no other file.

    The arguments are those of transformers' `BertConfig`, listed so that no other can come from a
    file. `vocabulary_bytes` is the length of its tokens as UTF-8, with one a line.
    """

    vocabulary: Tensor

    def __init__(
        self,
        max_tokens: int,
        vocabulary_bytes: int = 0,
        do_lower_case: bool = True,
        vocab_size: int = 30522,
        hidden_size: int = 768,
        num_hidden_layers: int = 12,
        num_attention_heads: int = 12,
        intermediate_size: int = 3072,
        max_position_embeddings: int = 512,
        type_vocab_size: int = 2,
        layer_norm_eps: float = 1e-12,
    ) -> None:
        super().__init__()
        transformers = import_extra("transformers", "text")
        config = transformers.BertConfig(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            num_hidden_layers=num_hidden_layers,
            num_attention_heads=num_attention_heads,
            intermediate_size=intermediate_size,
            max_position_embeddings=max_position_embeddings,
            type_vocab_size=type_vocab_size,
            layer_norm_eps=layer_norm_eps,
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False).requires_grad_(False)
        self.register_buffer("vocabulary", torch.zeros(vocabulary_bytes, dtype=torch.uint8))
        self.width, self._lowers = hidden_size, do_lower_case
        self._max_tokens = min(max_tokens, max_position_embeddings)
        self._kept: dict[tuple[object, ...], list[Caption]] = {}

    def forward(self, phrases: tuple[str, ...]) -> list[Caption]:
        """Return as many captions as the phrases need. Each prompt is computed only once."""
        key = (phrases, self.vocabulary.device, self.bert.dtype)
        if (captions := self._kept.get(key)) is None:
            if len(self._kept) >= _MAX_KEPT:
                self._kept.clear()
            start, stop, *ends = map(self._tokenizer.token_to_id, ("[CLS]", "[SEP]", ".", "?"))
            captions = []
            for group in self._groups(phrases):
                ids, tokens = [start], []
                for words in group:
                    tokens.append(list(range(len(ids), len(ids) + len(words))))
                    ids += [*words, ends[0]]
                ids.append(stop)
                captions.append(self.encoded(ids, [n in (start, stop, *ends) for n in ids], tokens))
            self._kept[key] = captions
        return captions

    def _groups(self, phrases: Sequence[str]) -> Iterator[list[list[int]]]:
        """Yield the phrases' token ids, as many at a time as fit in a caption."""
        encoded = self._tokenizer.encode_batch(list(phrases), add_special_tokens=False)
        group: list[list[int]] = []
        room = self._max_tokens - 2  # without [CLS] and [SEP]
        for phrase, each in zip(phrases, encoded, strict=True):
            if not each.ids or "[UNK]" in each.tokens:
                raise InputError(
                    f"The model's vocabulary cannot spell {phrase!r}. Give that class English "
                    'words, as in --prompt "NAME=words".'
                )
            if len(each.ids) + 1 > self._max_tokens - 2:
                raise InputError(
                    f"{phrase[:40]!r}... has {len(each.ids)} tokens, and the model takes "
                    f"{self._max_tokens - 3} for one class. Shorten it."
                )
            if len(each.ids) + 1 > room:
                yield group
                group, room = [], self._max_tokens - 2
            group.append(each.ids)
            room -= len(each.ids) + 1
        yield group

    def encoded(self, ids: list[int], ends_phrase: list[bool], tokens: list[list[int]]) -> Caption:
        """Run BERT so that each phrase sees only itself."""
        device, dtype = self.vocabulary.device, self.bert.dtype
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            ends = torch.tensor(ends_phrase, device=device).long()
            phrase = ends.cumsum(0) - ends
            may_attend = phrase[:, None] == phrase
            positions = may_attend.tril(-1).sum(1)
            mask = (~may_attend).to(dtype) * torch.finfo(dtype).min
            inputs = torch.tensor([ids], device=device)
            outputs = self.bert.eval()(
                inputs, mask[None, None], torch.zeros_like(inputs), positions[None]
            )
        return Caption(outputs.last_hidden_state[0], positions, may_attend, tokens)

    @cached_property
    def _tokenizer(self) -> Any:
        lines = self.vocabulary.cpu().numpy().tobytes().decode().split("\n")
        ids = {token: number for number, token in enumerate(lines)}
        if lacking := {"[CLS]", "[SEP]", "[UNK]", "."} - ids.keys():
            raise InputError(f"The model's vocabulary lacks {min(lacking)}, so it is not BERT's.")
        return import_extra("tokenizers", "text").BertWordPieceTokenizer(
            ids, lowercase=self._lowers
        )

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._kept.clear()
        vars(self).pop("_tokenizer", None)
        super()._load_from_state_dict(*arguments, **options)
