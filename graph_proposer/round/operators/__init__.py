"""The operators of a decoder layer, in plain torch and in each device's own kernels."""
