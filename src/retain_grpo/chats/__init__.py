"""Chats from users' files, and the tokens of theirs that `algorithm.protect_transcripts` anchors."""

# How many a launch protects by default. Each costs some milliseconds at the start, and a scored row in the first step.
MAX_CHATS = 4096
