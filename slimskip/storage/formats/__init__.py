"""The bytes of .pt and safetensors files."""
