"""Our own decoder, on kernels generated for the host."""
