"""AdamW, Muon, the gradient norm and schedules."""
