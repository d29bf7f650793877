"""From a chat's messages to rows of text, through the model's chat template."""
