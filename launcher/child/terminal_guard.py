"""Puts back the modes of the terminal on stdout, should the launcher be killed while it has changed them.

Each line of stdin holds the original modes and the changed ones, or nothing once they are restored.
"""

import json
import sys
import termios

if __name__ == "__main__":
    states = []
    for line in sys.stdin:
        states = json.loads(line)
    # An interactive shell may have been quicker, and be using modes of its own by now.
    if states and json.loads(json.dumps(termios.tcgetattr(1), default=ord)) == states[1]:
        termios.tcsetattr(1, termios.TCSANOW, states[0])
