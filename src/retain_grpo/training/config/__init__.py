"""What a command asks for: our options, its data, the checks on both, and what `doctor` previews."""
