"""Checks the GPU path from a bundle, through scripts/gpu-check. Only peer.py needs more than the standard library."""
