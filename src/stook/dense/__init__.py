"""Matrix products and convolutions: instances of one contraction, lowered under a schedule."""
