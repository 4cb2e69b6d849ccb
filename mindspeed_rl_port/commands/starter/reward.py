"""The reward that config.yaml names. docs/rewards.md describes the other forms that it may take."""


def reward(response: str, label: str, row: dict) -> float:
    """`label` is the row's answer, and `row` holds its columns.

    Training needs the answers to one prompt to score differently, so give partial credit where you can.
    """
    if label.lower() not in response.lower():
        return 0.0
    return 0.5 + 0.5 * len(label) / len(response.strip())  # 1 for the answer alone
