"""mmdet's R-CNN training losses, computed for a whole batch in tensors of fixed shape.

Lists of varying length become padded tensors with flags, so the host never reads a value. Every
layer and setting is read from the built mmdet model; `support.py` says which models qualify.
"""
