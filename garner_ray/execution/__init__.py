"""The interface through which stages run their work, and its in-process implementation. `runtime` has the Ray one."""
