"""Grading processes import this, so it imports nothing."""


def share_of_digits(response, label, row):
    return sum(map(str.isdigit, response)) / max(len(response), 1)
