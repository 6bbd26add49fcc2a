"""Benchmarks. Each runs its contenders side by side, and `python -m benchmarks` runs them all."""
