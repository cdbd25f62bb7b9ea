"""Front ends, encoders, and the backbone that joins one of each."""
