"""Questions and answers for `msrl verify`, where a config has no rows. A language model wrote them."""

PASSAGES = (
    (
        "A ferry holds 48 cars and crosses a lake 7 times a day. On Monday it was full on 5 crossings and "
        "half full on the others. How many cars did it carry that day?\n",
        "The full crossings carried 5 * 48 = 240 cars. That leaves 7 - 5 = 2 crossings, each with "
        "48 / 2 = 24 cars, which makes 48 more. In all the ferry carried 240 + 48 = 288 cars.",
    ),
    (
        "Why does a lake freeze from the top down, and not from the bottom up?\n",
        "Water is densest at about four degrees Celsius. Once the whole lake has cooled that far, colder "
        "water stays at the surface, where it freezes. The ice floats and slows the loss of heat, so the "
        "water below stays liquid and fish can live through the winter.",
    ),
    (
        "Write a Python function that returns the longest word in a sentence.\n",
        "def longest_word(sentence):\n    words = sentence.split()\n"
        '    return max(words, key=len, default="")'
        "\n\nIt splits the sentence at spaces. If several words are equally long, it returns the first.",
    ),
    (
        "Our meeting on Thursday has to move. Draft a short note that tells the team.\n",
        "Hello everyone,\n\nThe room is being painted on Thursday, so we will meet on Friday at ten instead. "
        "The agenda has not changed. If you cannot come, please send me your comments the day before.",
    ),
)
