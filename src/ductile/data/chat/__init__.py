"""From the messages of a chat to rows, through a chat template."""
