"""Training, and all else that reaches into mmengine's runner."""
