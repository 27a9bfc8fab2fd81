"""What `slimskip.convert` makes of a Keras model. Pickles name the class under this path."""

from slimskip.layers.keras.converted.model import ConvertedModel as ConvertedModel
