"""What one row costs in each part of a stock step, as shares of the whole. They are assumed, for a large model."""

GENERATION_COST = 0.46
FORWARD_COST = 0.17
UPDATE_COST = 0.37
