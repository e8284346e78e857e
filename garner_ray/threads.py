"""Stops idle threads from busy-waiting, which on a loaded machine takes cores from the threads that have work."""

WAIT_WITHOUT_SPINNING = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "0", "OPENBLAS_THREAD_TIMEOUT": "16"}
"""Environment variables for OpenMP and OpenBLAS. They must be set before those libraries are loaded."""
