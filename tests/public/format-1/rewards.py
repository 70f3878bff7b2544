def letters(completions, answer, **columns):
    """The share of a completion that is letters, and 1 more if it holds the answer."""
    return [
        sum(map(str.isalpha, text)) / max(len(text), 1) + (wanted in text)
        for text, wanted in zip(completions, answer, strict=True)
    ]
