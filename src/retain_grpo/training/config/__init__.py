"""What a command asks for: our options, its data, and the checks on both."""
