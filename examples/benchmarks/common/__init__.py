"""What several benchmarks share: the machine, child programs and synthetic tasks."""
