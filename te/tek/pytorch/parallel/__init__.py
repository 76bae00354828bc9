"""What the layers do across ranks, on `torch.distributed`."""
