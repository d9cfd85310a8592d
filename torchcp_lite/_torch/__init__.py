"""What every layer needs of torch itself: tensors, modules, processes and private names."""
