"""The rules that say yes or no to each sample, at a certified rate of errors."""
