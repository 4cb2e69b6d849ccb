"""MindSpeed-RL's keys and model blocks, and where our results differ from its own."""
