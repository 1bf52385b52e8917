"""Checks the GPU path from a bundle. scripts/gpu-check is the way in. Only peer.py needs more than Python itself."""
