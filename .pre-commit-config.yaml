# The hooks use the tools in .venv, so they agree with `make lint`. Run `make install` first.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: import-contracts
        name: import contracts
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
