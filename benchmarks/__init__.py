"""Speed and memory beside the public Swins: `python -m benchmarks --help`."""
