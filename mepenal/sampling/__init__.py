"""The sampling design: weights and clusters, and how scores add up under it."""
