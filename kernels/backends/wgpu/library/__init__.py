"""Hand-written shaders, and the custom lowerings that use them."""
