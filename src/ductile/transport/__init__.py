"""The few collectives that everything else uses, over torch.distributed."""
