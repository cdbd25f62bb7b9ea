"""`--compile`, applied to a plain model from outside."""
