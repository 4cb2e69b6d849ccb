"""Groups of workers: in this process, forked, on Ray or under torchrun."""
