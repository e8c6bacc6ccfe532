"""What happens before step 1: restoring the memory, scoring kept responses again, and pre-init."""
