"""The convolution in Gluon, for NVIDIA GPUs."""
