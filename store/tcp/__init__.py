"""The store that dlaunch serves itself: its protocol, server and client."""
