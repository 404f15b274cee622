"""Matrix products of tensors."""
