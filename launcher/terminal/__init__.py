"""The user's terminal, and the pseudo-terminals that stand for it in the ranks.

    keyboard.py ── launcher.py ◄── messages.py ──► node.py ── rank_input.py, ptys.py

The two sides are in one process, or at the two ends of ssh.
"""
