"""Word error rates, and probes of a frozen encoder's layers."""
