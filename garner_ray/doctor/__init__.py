"""`garner doctor`, which checks that the machines have what a long run needs."""
