"""Training losses. Each owns a backbone and a head."""
