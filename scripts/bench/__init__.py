"""Measures meshtune beside its peers. scripts/benchmark is the entry point."""
