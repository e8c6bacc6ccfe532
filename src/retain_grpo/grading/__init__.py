"""Whether a response is right: finding its answer, comparing that with the gold answer, and the graders."""
