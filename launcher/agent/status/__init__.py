"""What a node tells of itself and its ranks, to its record and to whoever asks."""
