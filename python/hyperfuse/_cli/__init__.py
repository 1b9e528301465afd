"""The commands of `python -m hyperfuse`."""
