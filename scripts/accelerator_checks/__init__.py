"""The parts of scripts/check-accelerator."""
