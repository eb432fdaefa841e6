"""The sparse kernels, each beside the function that plans its launches."""
