"""Reading and checking what users pass: arguments, logits, targets, names and samples."""
