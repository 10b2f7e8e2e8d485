"""Arrays and pytrees in .npy, .npz and .safetensors files. Nothing here can unpickle."""
