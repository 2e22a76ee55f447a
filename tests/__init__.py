"""A package, since mmsegmentation installs one named `tests`, which would hide a plain folder."""

import gc

# The default would have the cycle collector walk torch's and mmdet's objects again and again.
gc.set_threshold(100_000, 20, 20)
