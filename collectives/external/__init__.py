"""`dlaunch.init()` in a job that another launcher started."""
