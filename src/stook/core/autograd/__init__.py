"""How PyTorch differentiates, batches, traces and compiles an operation."""
