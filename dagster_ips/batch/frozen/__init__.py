"""Keep the target's frozen rows as they are, whatever a batch computes for them."""
