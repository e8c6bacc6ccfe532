"""Chats from users' files, and the tokens of theirs that `algorithm.protect_transcripts` anchors."""
