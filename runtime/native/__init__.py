"""Int8 versions on our own C kernels. Everything but `loader` needs the compiled extension."""
