"""Compare the plans and peaks of two commits. `torch_models` and `keras_models` list the models."""
