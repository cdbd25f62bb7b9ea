"""The one trainer. It never names a model."""
