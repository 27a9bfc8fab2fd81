"""How `verify` runs two models, and how it judges their difference."""
