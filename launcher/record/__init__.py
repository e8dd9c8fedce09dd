"""What each run leaves in the home folder, for `dlaunch status`."""
