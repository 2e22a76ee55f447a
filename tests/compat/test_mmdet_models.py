from types import SimpleNamespace

import torch
import transformers

from swin_det.compat.mmdet_models import adapt_bert
from tests.helpers import assert_close


def test_phrases_that_a_mask_keeps_apart_are_encoded_as_if_alone():
    sizes = dict(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    bert = transformers.BertModel(transformers.BertConfig(**sizes)).eval()
    parts = SimpleNamespace(body=SimpleNamespace(model=bert))
    adapt_bert(model := SimpleNamespace(tokenizer=lambda texts: texts, language_backbone=parts))
    assert model.tokenizer.batch_encode_plus(["a"]) == ["a"]

    words, phrase = torch.tensor([[1, 2, 3, 4, 5]]), torch.tensor([0, 0, 0, 1, 1])
    both = bert(input_ids=words, attention_mask=(phrase[:, None] == phrase)[None])
    assert_close(both.last_hidden_state[:, :3], bert(words[:, :3]).last_hidden_state)
