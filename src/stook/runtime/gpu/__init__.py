"""OpenCL and CUDA behind one protocol. Neither library is imported until it is asked for."""
