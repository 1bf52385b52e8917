"""Measures meshtune beside its peers. scripts/benchmark is the way in."""
