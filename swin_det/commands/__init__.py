"""The commands that stand above training: `test`, `demo` and `run`."""
