"""The kernels of each device, behind one protocol."""
