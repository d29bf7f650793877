"""The cases that run one training job with Ductile and with its peers."""
