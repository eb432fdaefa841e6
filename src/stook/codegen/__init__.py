"""Printers from the IR to LLVM IR and to C."""
