"""What `Decoder`, `LinearCrossEntropy` and `ChunkedModel` share."""
