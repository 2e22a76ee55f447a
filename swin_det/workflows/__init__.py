"""Whole jobs: training, scoring and the demo."""
