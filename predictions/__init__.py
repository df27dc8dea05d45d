"""From any model's probabilities to answers that a user can act on: how good, how sure, and why."""
