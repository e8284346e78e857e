#!/usr/bin/env python3
"""`garner sweep` as a script for `ray job submit`. It takes the same options."""

import sys

from garner_ray.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]]))
