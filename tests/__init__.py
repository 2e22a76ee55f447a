"""A package, since mmsegmentation installs one named `tests`, which would hide a plain folder."""
