"""A short, seeded scripts/soak."""

import sys

from launch import BINARY, ROOT, execute


def test_eight_kills_lose_nothing(tmp_path):
    soak = [sys.executable, ROOT / "scripts" / "lib" / "soak.py", "--kills", 8, "--seed", 1]
    assert "passed: 8 kills" in execute(soak, tmp_path, env={"MESHTUNE": BINARY}).stdout
