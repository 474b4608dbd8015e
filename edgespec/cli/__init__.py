"""What people touch: the commands, and all that is printed."""
