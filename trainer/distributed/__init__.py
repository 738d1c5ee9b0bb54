"""The process group, launchers and signals."""
