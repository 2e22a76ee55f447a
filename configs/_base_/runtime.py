_base_ = ["mmdet::_base_/default_runtime.py", "./swin_parts.py"]

default_hooks = dict(
    checkpoint=dict(_base_.own_checkpoints, _delete_=True), logger=dict(interval=10)
)
