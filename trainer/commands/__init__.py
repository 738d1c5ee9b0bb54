"""What each rank does for each command."""
