"""What the frameworks have in C++ for their devices."""
