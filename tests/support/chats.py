"""Rows for files of transcripts."""


def chat(*texts, **columns):
    """A row in which the user and the assistant say these texts in turn."""
    turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return {"messages": turns, **columns}
