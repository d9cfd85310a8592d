"""The arithmetic that the methods share: the exact rank, ties, draws and array routines."""
