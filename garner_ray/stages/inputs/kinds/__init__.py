"""The kinds of input. Each file has a function from a `Run` to a `Computed`, which `KINDS` in `work.py` lists."""
