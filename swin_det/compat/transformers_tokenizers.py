"""mmdet 3.3 calls `batch_encode_plus`, which transformers 5 replaced by a plain call."""

from importlib import import_module
from importlib.util import find_spec


def restore_batch_encode_plus() -> None:
    if find_spec("transformers") is not None:  # else mmdet says to install it
        tokenizer = import_module("transformers").PreTrainedTokenizerBase
        if not hasattr(tokenizer, "batch_encode_plus"):
            tokenizer.batch_encode_plus = tokenizer.__call__
