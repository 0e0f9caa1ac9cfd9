"""Moving tensors and short notes between ranks."""
