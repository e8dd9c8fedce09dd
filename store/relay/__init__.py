"""One node's relay: its ranks reach the store through it, and the store sees only the node."""
