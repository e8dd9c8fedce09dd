"""What an attempt's ranks are due: to start, to be signalled, to be killed. No I/O and no clock."""
