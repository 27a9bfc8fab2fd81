"""The name by which pickles find a converted model whose own class matters."""

from slimskip.conversion.keras.subclassed import unpickle as unpickle
