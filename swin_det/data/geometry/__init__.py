"""Boxes, masks and tiles."""
