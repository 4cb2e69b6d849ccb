from simulator.tiny_tokenizer import *  # noqa: F403
