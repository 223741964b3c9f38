"""Kernels for what the libraries of a device lack. There is a folder for each device, and one for lookup."""
