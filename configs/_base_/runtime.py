_base_ = "mmdet::_base_/default_runtime.py"

custom_imports = dict(imports=["swin_det"])
default_hooks = dict(
    checkpoint=dict(_delete_=True, type="LastAndBestHook"),
    logger=dict(interval=10),
)
