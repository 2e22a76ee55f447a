"""Workarounds for other packages, one file each."""
