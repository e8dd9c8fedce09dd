import sys


def main() -> None:
    from dlaunch.launcher.child import origins

    sys.path[:] = origins.standard_first()  # a logging/ or random.py of the user's is for the ranks
    from dlaunch.launcher import cli

    cli.main()


if __name__ == "__main__":
    main()
