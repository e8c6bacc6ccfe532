"""What `retain-grpo bank` and `retain-grpo kept` do: show, edit and export a stored memory."""
