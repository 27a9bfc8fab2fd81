"""The pickle inside a .pt file, read and written as data.

`pickle` itself cannot serve. It writes a name such as torch.FloatStorage only after importing
torch, and even a restricted unpickler calls and mutates real objects. Here a name in the file is
just a string, and nothing that the file names is ever imported or called.
"""
