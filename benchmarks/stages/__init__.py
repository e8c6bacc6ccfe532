"""The benchmark `stages`: two stages of GRPO, and how much of the first survives the second under each remedy."""
