"""The experts and routers of transformers' mixture-of-experts models."""
