"""What a run shows and keeps: its folder, its terminal display and its timings."""
