"""The annotation for a pair of numbers in a custom op's signature."""

from typing import List  # noqa: UP035

Ints = List[int]  # noqa: UP006 (torch 2.6 infers no schema from `list[int]`)
