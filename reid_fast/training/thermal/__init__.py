"""Training the thermal person detector."""
