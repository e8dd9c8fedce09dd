import getpass
import os
import sys

if os.environ["RANK"] == "0":
    print("secret of", len(getpass.getpass("key: ")), sys.stdin.isatty(), sys.stdout.isatty())
