"""Running users' layers a second time for backward, in torch."""
