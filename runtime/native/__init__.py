"""Int8 versions on our own C kernels. Everything but `choice` needs the compiled extension."""
