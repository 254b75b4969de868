"""The causal depthwise convolution that precedes the scan in a Mamba block."""
