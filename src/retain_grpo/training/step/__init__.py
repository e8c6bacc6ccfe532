"""What happens in a step: judging the rollouts, laying out the actor's batch, metrics and warnings."""
