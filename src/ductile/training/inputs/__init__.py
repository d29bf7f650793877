"""What a job reads before it trains: its data, its model folder, its score head and its second model."""
