"""The base training engine: log-probs, values and the train step."""
